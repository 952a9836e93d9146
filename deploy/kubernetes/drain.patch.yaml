# For the Deployment of vllm.yaml or sglang.yaml: an engine is drained before it is stopped.
# Its image has no kvatlas, so its preStop hook asks a container of ours, and waits for that.
# That container tells the pod's agent, through the agent's data directory, and needs no token.
spec:
  template:
    spec:
      terminationGracePeriodSeconds: 330
      initContainers:
        - name: drain
          restartPolicy: Always
          image: KVATLAS_IMAGE
          command:
            - sh
            - -c
            - |
              trap exit TERM
              while :; do
                if [ -e /run/drain/asked ]; then
                  kvatlas node drain --local --data-dir=/var/lib/kvatlas/agent --wait --timeout-s=300
                  rm -f /run/drain/asked
                fi
                sleep 1
              done
          resources:
            requests: {cpu: 10m, memory: 16Mi}
            limits: {memory: 256Mi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: drain, mountPath: /run/drain}
            - {name: agent-store, mountPath: /var/lib/kvatlas, readOnly: true}
      containers:
        - name: engine
          lifecycle:
            preStop:
              exec:
                command: [sh, -c, "touch /run/drain/asked; while [ -e /run/drain/asked ]; do sleep 1; done"]
          volumeMounts:
            - {name: drain, mountPath: /run/drain}
      volumes:
        - name: drain
          emptyDir: {}
