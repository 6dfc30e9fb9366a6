# vLLM with its usual entry point, and gpuprof as a sidecar. The image is vLLM's, plus `pip install gpuprof-auto`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm
spec:
  selector:
    matchLabels: {app: llm}
  template:
    metadata:
      labels: {app: llm}
    spec:
      shareProcessNamespace: true  # so that the sidecar can tell a stopped rank from a busy one
      initContainers:
        - name: gpuprof
          image: vllm-with-gpuprof
          restartPolicy: Always  # a sidecar: it starts before the server and ends after it
          # watch ends with the server's processes, and the loop takes up their restart.
          command:
            - sh
            - -c
            - |
              trap 'kill $watch; wait $watch; exit' TERM
              while :; do gpuprof watch "$GPUPROF_DIR" & watch=$!; wait $watch; sleep 1; done
          env:
            - {name: GPUPROF_DIR, value: /runs/llm}
            - {name: GPUPROF_METRICS_FILE, value: /metrics/gpuprof.prom}
            - {name: GPUPROF_KEEP_DISK, value: 10GB}
            # For the GPUs' health, without claiming one. Some clusters do not allow this.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          volumeMounts:
            - {name: runs, mountPath: /runs}
            - {name: metrics, mountPath: /metrics}
      containers:
        - name: server
          image: vllm-with-gpuprof
          args: [Qwen/Qwen3-8B]
          env:
            - {name: GPUPROF_DIR, value: /runs/llm}
            - {name: GPUPROF_MAX_DISK, value: 20GB}
          resources:
            limits: {nvidia.com/gpu: 1}
          startupProbe:
            httpGet: {path: /health, port: 8000}
            periodSeconds: 10
            failureThreshold: 180
          livenessProbe:
            exec:
              # Only a hang, which is status 1, may restart the server. No failure of gpuprof's does.
              command: [sh, -c, 'out=$(gpuprof status "$GPUPROF_DIR" --check); case "$?$out" in 1Hang*) echo "$out"; exit 1;; esac']
            periodSeconds: 20
            timeoutSeconds: 15
            failureThreshold: 3
          volumeMounts:
            - {name: runs, mountPath: /runs}
        - name: node-exporter
          image: prom/node-exporter
          args: [--collector.disable-defaults, --collector.textfile, --collector.textfile.directory=/metrics]
          ports:
            - {name: metrics, containerPort: 9100}
          volumeMounts:
            - {name: metrics, mountPath: /metrics, readOnly: true}
      volumes:
        - {name: runs, emptyDir: {}}
        - {name: metrics, emptyDir: {}}
