# A server that is restarted when it keeps failing to get GPU memory, with a sidecar for metrics.
# The image is yours: the server's, with the vramcap command added.
apiVersion: v1
kind: Pod
metadata:
  name: triton
spec:
  volumes:
    - name: vramcap
      emptyDir: { medium: Memory }
  containers:
    - name: server
      image: triton-with-vramcap
      command: [vramcap, run, --group, triton, --limit, 95%, --advertise, 85%, --wait, --]
      args: [tritonserver, --model-repository, /models]
      env:
        - { name: VRAMCAP_STATE_DIR, value: /run/vramcap }
      volumeMounts:
        - { name: vramcap, mountPath: /run/vramcap }
      resources:
        limits: { nvidia.com/gpu: 1 }
      # Holds the liveness probe back while models load, when refusals are routine.
      startupProbe:
        httpGet: { path: /v2/health/ready, port: 8000 }
        periodSeconds: 10
        failureThreshold: 60
      # Must fail for longer than the window, so that refusals from startup cause no restart.
      livenessProbe:
        exec:
          command: [vramcap, health, triton, --window, 30s]
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 5
    # Runs as the same user as the server, and needs no GPU.
    - name: metrics
      image: triton-with-vramcap
      command: [vramcap, serve, --listen, "0.0.0.0:9479", --window, 30s]
      env:
        - { name: VRAMCAP_STATE_DIR, value: /run/vramcap }
      volumeMounts:
        - { name: vramcap, mountPath: /run/vramcap }
      ports:
        - { name: metrics, containerPort: 9479 }
