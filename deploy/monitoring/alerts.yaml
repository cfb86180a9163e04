groups:
  - name: gpuslice
    rules:
      - alert: GpusliceDown
        # Where pods are scraped by their annotations, the job has another name.
        expr: (up{job=~".*gpuslice.*"} or up{app_kubernetes_io_name=~"gpuslice-.*"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "gpuslice at {{ or $labels.node $labels.instance }} does not answer"
          description: |
            Running slices keep their limits, but no new one starts on a node whose daemon is down.
            Run `gpuslice doctor --cluster`, and read that pod's log. Without Kubernetes: `systemctl status gpuslice`.
      - alert: GpusliceCardOutOfService
        expr: xgpu_device_health == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Card {{ $labels.gpu_index }} of {{ or $labels.node $labels.instance }} is out of service"
          description: |
            `gpuslice status` gives the fault. The card takes no new slice, and returns by itself once it is well.
            Delete its pods, which have a GPULost event, so that they move. If it stays out, reset it or reboot the node.
      - alert: GpusliceCardUnwatched
        expr: gpuslice_card_unwatched > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The health of card {{ $labels.gpu_index }} of {{ or $labels.node $labels.instance }} cannot be read"
          description: |
            The card stays in service, but a fault may go unseen. `gpuslice status` says which call of NVML fails.
      - alert: GpusliceCardFlaps
        expr: changes(xgpu_device_health[15m]) > 1
        labels: {severity: warning}
        annotations:
          summary: "Card {{ $labels.gpu_index }} of {{ or $labels.node $labels.instance }} left service and came back"
          description: |
            The node's GPUFault event and `dmesg | grep Xid` give the cause.
            If it happens again, drain the node and test the card.
      - alert: GpusliceNodeWithoutCards
        expr: gpuslice_node_waiting == 1
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ or $labels.node $labels.instance }} is in a pool, and has no usable card"
          description: |
            `gpuslice pool list` gives the reason: no driver, cards in MIG mode with no instance, or cards that do not answer.
            The node joins by itself once `nvidia-smi` there shows a sound card.
      - alert: GpusliceCardHot
        expr: gpuslice_card_temperature_celsius > 85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Card {{ $labels.gpu_index }} of {{ or $labels.node $labels.instance }} is at {{ $value }} C"
          description: |
            A hot card slows its clock, so every share does less work.
            Check the cooling, or lower the card's power limit with `nvidia-smi -pl`.
      - alert: GpusliceOverQuota
        expr: gpuslice_slice_over_quota == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.tenant }} holds more than its quota"
          description: |
            Its neighbours may be refused memory that they have booked.
            End it or give it a larger slice. By default, gpuslice ends it once it takes its neighbours' memory.
      - alert: GpusliceShimBypassed
        expr: gpuslice_slice_bypassing_processes > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }} uses a card past the shim"
          description: |
            Nothing limits that process. It is most often a static or musl program, or has lost LD_PRELOAD.
            Use an image with glibc, or give it a whole card. `gpuslice status` names the process.
      - alert: GpusliceMemoryOutsideSlices
        expr: gpuslice_card_memory_foreign_bytes > 2^30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Programs outside gpuslice hold {{ $value | humanize1024 }}B of card {{ $labels.gpu_index }} of {{ or $labels.node $labels.instance }}"
          description: |
            Find them with `nvidia-smi` on the host.
            A pod that asks for no GPU gets every card if the toolkit obeys its NVIDIA_VISIBLE_DEVICES; see the manual's Kubernetes page.
      - alert: GpusliceMemoryRefused
        expr: rate(gpuslice_slice_refused_allocations_total[5m]) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.tenant }} keeps being refused memory"
          description: |
            Frameworks free their caches and try again, so it may only be slow.
            Give it a larger slice, or have it use smaller batches.
      - alert: GpusliceBindsFailing
        expr: rate(gpuslice_extender_binds_total{result="refused"}[5m]) > ignoring(result) rate(gpuslice_extender_binds_total{result="granted"}[5m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Most binds of GPU pods fail
          description: |
            The pending pods' events give the cause.
            Check that the API server is well, and that no other webhook refuses bindings.
