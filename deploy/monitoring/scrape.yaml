# For a Prometheus in the cluster. With its operator, the chart's `serviceMonitor` does the same.
scrape_configs:
  - job_name: gpuslice
    # The series name the tenants' pods, not the one that is scraped.
    honor_labels: true
    kubernetes_sd_configs: [{role: pod}]
    relabel_configs:
      - action: keep
        source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_name, __meta_kubernetes_pod_container_port_name]
        regex: gpuslice-(node|control);metrics
      - {source_labels: [__meta_kubernetes_pod_node_name], target_label: node}
