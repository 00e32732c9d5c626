# What the other files here share. Apply it once.
apiVersion: v1
kind: Namespace
metadata: {name: raysft}
---
# Runs outlive their clusters here. With a bucket in RAYSFT_OUTPUT, no such volume is needed.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: shared, namespace: raysft}
spec:
  accessModes: [ReadWriteMany]
  storageClassName: your-shared-class
  resources:
    requests: {storage: 1Ti}
---
# `kubectl port-forward` is not subject to this.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: ray-is-private, namespace: raysft}
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {}}]
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports: [{port: 8265}]
    - from: [{namespaceSelector: {}}]
      ports: [{port: 8080}]   # Metrics, for Prometheus.
