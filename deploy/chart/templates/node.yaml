{{- $node := .Values.node }}
{{- $part := dict "root" . "part" "node" }}
{{- /* On GKE's own system, nothing under /var/lib may be executed. */}}
{{- $isGke := or (contains "-gke" .Capabilities.KubeVersion.Version) (.Capabilities.APIVersions.Has "networking.gke.io/v1") }}
{{- $state := $node.stateFolder | default (ternary "/home/kubernetes/bin/gpuslice" "/var/lib/gpuslice" $isGke) }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuslice-node
  namespace: {{ .Release.Namespace | quote }}
spec:
  {{- with $node.updateStrategy }}
  updateStrategy: {{ toJson . }}
  {{- end }}
  selector:
    matchLabels: {app.kubernetes.io/name: gpuslice-node}
  template:
    metadata:
      {{- include "gpuslice.podMetadata" $part | nindent 6 }}
    spec:
      serviceAccountName: gpuslice-node
      # The audit must see the pids that NVML gives.
      hostPID: true
      priorityClassName: gpuslice
      {{- include "gpuslice.placement" $part | nindent 6 }}
      containers:
        - name: node
          {{- include "gpuslice.image" . | nindent 10 }}
          command: [gpuslice, node]
          args:
            - --name=$(NODE_NAME)
            - --pod=$(POD_NAME)
            - --host-root=/host
            - --runtime-folder=/run/gpuslice
            - --metrics=0.0.0.0:2112
            {{- if .Values.logJson }}
            - --log-json
            {{- end }}
            - --kubelet={{ $node.kubeletFolder }}
            {{- with $node.driverFolder }}
            - --driver-folder={{ . }}
            {{- end }}
            - --handover={{ .Values.handover }}
            - --on-violation={{ .Values.onViolation }}
            {{- with .Values.simulate }}
            - --simulate={{ join "," . | nospace }}
            {{- end }}
          ports: [{name: metrics, containerPort: 2112}]
          env:
            - {name: GPUSLICE_HOME, value: {{ quote $state }}}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          resources: {{ toJson $node.resources }}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, timeoutSeconds: 5, periodSeconds: 2}
          volumeMounts:
            # At the host's own paths, since the kubelet is given paths in them.
            - {name: state, mountPath: {{ quote $state }}}
            - {name: runtime, mountPath: /run/gpuslice}
            - {name: plugins, mountPath: "{{ $node.kubeletFolder }}/device-plugins"}
            - {name: pod-resources, mountPath: "{{ $node.kubeletFolder }}/pod-resources", readOnly: true}
            - {name: registry, mountPath: "{{ $node.kubeletFolder }}/plugins_registry"}
            - {name: cdi, mountPath: /var/run/cdi}
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
      volumes:
        - {name: state, hostPath: {path: {{ quote $state }}, type: DirectoryOrCreate}}
        - {name: runtime, hostPath: {path: /run/gpuslice, type: DirectoryOrCreate}}
        # The kubelet keeps this one here, whatever its --root-dir.
        - {name: plugins, hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}}
        - {name: pod-resources, hostPath: {path: "{{ $node.kubeletFolder }}/pod-resources", type: Directory}}
        - {name: registry, hostPath: {path: "{{ $node.kubeletFolder }}/plugins_registry", type: Directory}}
        - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
        - {name: host, hostPath: {path: /, type: Directory}}
---
# The system's own classes are refused outside kube-system on some clouds.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: gpuslice
value: 1000000000
description: Keeps gpuslice's own pods from being preempted by those that need them.
