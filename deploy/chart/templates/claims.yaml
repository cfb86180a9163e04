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
{{- end }}
