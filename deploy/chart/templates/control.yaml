{{- $namespace := quote .Release.Namespace }}
{{- $version := include "gpuslice.version" . }}
{{- $part := dict "root" . "part" "control" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpuslice-control
  namespace: {{ $namespace }}
spec:
  replicas: {{ .Values.control.replicas }}
  {{- with .Values.control.updateStrategy }}
  strategy: {{ toJson . }}
  {{- end }}
  selector:
    matchLabels: {app.kubernetes.io/name: gpuslice-control}
  template:
    metadata:
      {{- include "gpuslice.podMetadata" $part | nindent 6 }}
    spec:
      serviceAccountName: gpuslice-control
      priorityClassName: gpuslice
      {{- include "gpuslice.placement" $part | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app.kubernetes.io/name: gpuslice-control}}
      containers:
        - name: control
          {{- include "gpuslice.image" . | nindent 10 }}
          command: [gpuslice, control]
          args:
            # The one port but 443 that a private GKE cluster lets its API server reach.
            - --webhook=0.0.0.0:10250
            - --metrics=0.0.0.0:2112
            - --placement={{ .Values.placement }}
            {{- if .Values.logJson }}
            - --log-json
            {{- end }}
          ports: [{name: metrics, containerPort: 2112}]
          {{- include "gpuslice.unprivileged" . | nindent 10 }}
          resources: {{ toJson .Values.control.resources }}
          livenessProbe: {httpGet: {path: /healthz, port: 10250, scheme: HTTPS}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: 10250, scheme: HTTPS}, timeoutSeconds: 5, periodSeconds: 2}
        # Managed clusters let nobody add an extender to their own scheduler.
        - name: scheduler
          image: {{ include "gpuslice.reference" (merge (dict "defaultTag" $version) .Values.scheduler) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [kube-scheduler, --config=/config/scheduler.yaml, --secure-port=0]
          {{- if semverCompare ">=1.24.0-0 <1.34.0-0" $version }}
          # An older scheduler may miss an agent's return and the extender's reminders, and wait five minutes.
          args: [--pod-max-in-unschedulable-pods-duration=10s]
          {{- end }}
          {{- include "gpuslice.unprivileged" . | nindent 10 }}
          resources: {{ toJson .Values.scheduler.resources }}
          # The extender's. Without it, this scheduler must give up the lease to the other replica.
          livenessProbe: {httpGet: {path: /healthz, port: 10250, scheme: HTTPS}, initialDelaySeconds: 2, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 2}
          volumeMounts: [{name: config, mountPath: /config}]
      volumes: [{name: config, configMap: {name: gpuslice-scheduler}}]
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpuslice-scheduler
  namespace: {{ $namespace }}
data:
  scheduler.yaml: |
    apiVersion: kubescheduler.config.k8s.io/{{ ternary "v1" "v1beta3" (semverCompare ">=1.25.0-0" $version) }}
    kind: KubeSchedulerConfiguration
    profiles:
      - schedulerName: gpuslice
        plugins:
          score:
            # A hundred times the usual weights, so that a pod's own wishes come before the extender's packing.
            enabled:
              - {name: TaintToleration, weight: 300}
              - {name: NodeAffinity, weight: 200}
              - {name: InterPodAffinity, weight: 200}
              - {name: PodTopologySpread, weight: 200}
            {{- if eq .Values.placement "least-stranded" }}
            # The extender weighs CPUs too, and these would spread what it packs.
            disabled: [{name: NodeResourcesFit}, {name: NodeResourcesBalancedAllocation}]
            {{- end }}
        # Replicas are spread only where they ask for it.
        pluginConfig: [{name: PodTopologySpread, args: {defaultingType: List, defaultConstraints: []}}]
    leaderElection: {leaderElect: true, resourceName: gpuslice-scheduler, resourceNamespace: {{ $namespace }}}
    clientConnection: {qps: 200, burst: 400}
    # A sample of the nodes may hold none whose cards fit.
    percentageOfNodesToScore: 100
    extenders:
      - urlPrefix: http://127.0.0.1:8888
        filterVerb: filter
        prioritizeVerb: prioritize
        bindVerb: bind
        preemptVerb: preempt
        weight: 10
        nodeCacheCapable: true
        httpTimeout: 30s
---
apiVersion: v1
kind: Service
metadata:
  name: gpuslice
  namespace: {{ $namespace }}
spec:
  selector: {app.kubernetes.io/name: gpuslice-control}
  ports: [{port: 443, targetPort: 10250}]
{{- if gt (int .Values.control.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gpuslice-control
  namespace: {{ $namespace }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: gpuslice-control}
{{- end }}
---
# These two are made empty here, so that they go with the chart and nobody needs the right to create them.
apiVersion: v1
kind: Secret
metadata:
  name: gpuslice-certificate
  namespace: {{ $namespace }}
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: gpuslice-scheduler
  namespace: {{ $namespace }}
