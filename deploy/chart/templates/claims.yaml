{{- $hasClaims := .Capabilities.APIVersions.Has "resource.k8s.io/v1/DeviceClass" }}
{{- /* `helm template` lists no kinds. */}}
{{- if not (.Capabilities.APIVersions.Has "apps/v1/Deployment") }}
  {{- range .Values.pools }}{{ $hasClaims = or $hasClaims .dra }}{{ end }}
{{- end }}
{{- if $hasClaims }}
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpuslice.io
spec:
  selectors:
    - cel: {expression: 'device.driver == "gpuslice.io" && !device.attributes["gpuslice.io"].?suspendable.orValue(false)'}
    - cel: {expression: '!has(device.attributes["gpuslice.io"].profile)'}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig.gpuslice.io
spec:
  selectors:
    - cel: {expression: 'device.driver == "gpuslice.io" && has(device.attributes["gpuslice.io"].profile)'}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: suspendable.gpuslice.io
spec:
  selectors:
    - cel: {expression: 'device.driver == "gpuslice.io" && device.attributes["gpuslice.io"].?suspendable.orValue(false)'}
  config: [{opaque: {driver: gpuslice.io, parameters: {suspendable: true}}}]
---
# The scheduler may meet a count of two with one card twice, and the program would then find a card missing.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-distinct-cards
spec:
  # An error in this policy must not refuse other drivers' claims.
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {operations: [CREATE], apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaims, resourceclaimtemplates]}
  variables:
    - name: devices
      expression: "(request.kind.kind == 'ResourceClaim' ? dyn(object).spec : dyn(object).spec.spec).?devices.orValue({})"
    # For each request, the ways to meet it, with the names by which a constraint can cover each.
    - name: choices
      expression: >-
        variables.devices.?requests.orValue([]).map(whole, has(whole.exactly) ?
        [{'asks': dyn(whole.exactly), 'names': dyn([whole.name])}] :
        whole.?firstAvailable.orValue([]).map(one, {'asks': dyn(one), 'names': dyn([whole.name, dyn(whole.name + '/' + one.name)])}))
    - name: distinct
      expression: variables.devices.?constraints.orValue([]).filter(rule, has(rule.distinctAttribute))
  validations:
    # A resident slice that names no memory takes all of a card, so it cannot get that card twice.
    - expression: >-
        variables.choices.all(choices, choices.all(choice,
        !(choice.asks.deviceClassName in ['gpuslice.io', 'suspendable.gpuslice.io', 'mig.gpuslice.io']) ||
        choice.asks.?count.orValue(1) <= 1 ||
        (choice.asks.deviceClassName != 'suspendable.gpuslice.io' &&
        !choice.asks.?capacity.requests.orValue({}).exists(name, name.endsWith('memory'))) ||
        variables.distinct.exists(rule, size(rule.?requests.orValue([])) == 0 || rule.requests.exists(name, name in choice.names))))
      message: "gpuslice: a count above 1 could get the same card twice; add `constraints: [{distinctAttribute: gpuslice.io/uuid}]` under `devices`"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-distinct-cards
spec:
  policyName: gpuslice-distinct-cards
  validationActions: [Deny]
{{- end }}
