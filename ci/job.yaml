# An example of a Kubernetes Job. The image is your own, with git, vmrun's package, and run-pr.sh on its path.
apiVersion: batch/v1
kind: Job
metadata:
  name: pull-request-123
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 86400
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        # The number of the group `kvm` on your nodes.
        supplementalGroups: [993]
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: test
          image: registry.example/vmrun:latest
          command: [run-pr.sh, "https://forge.example/team/app/pull/123", "npm ci && npm test", --cpus=2, --memory=3G]
          env:
            - {name: HOME, value: /tmp}
            - {name: VMRUN_CACHE, value: /cache}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          resources:
            limits:
              cpu: "2"
              memory: 4Gi
              # /dev/kvm, under the name that your cluster's device plugin gives it.
              devices.kubevirt.io/kvm: "1"
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - name: cache
          persistentVolumeClaim:
            claimName: vmrun-cache
