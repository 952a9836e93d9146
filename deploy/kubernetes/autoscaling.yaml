# Scales the Deployment of vllm.yaml on its pool's demand. It needs KEDA, and a Prometheus that
# scrapes port 7401 of every server. Put in your own Prometheus and model.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
spec:
  scaleTargetRef: {name: vllm}
  # To go to 0, also raise the routers' --max-wait-s above the time that a pod takes to start.
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # Slowly and one at a time, since each pod takes its cache with it.
        scaleDown:
          stabilizationWindowSeconds: 600
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        query: max(kvatlas_needed_nodes{model="HuggingFaceTB/SmolLM2-135M-Instruct"})
        # The nodes in one pod: its data-parallel ranks.
        threshold: "1"
        # While the gauge is missing, keep the size instead of reading it as no demand.
        ignoreNullValues: "false"
