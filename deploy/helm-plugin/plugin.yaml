# Makes stowage adopt a post-renderer for Helm 4. See docs/csi.md.
apiVersion: v1
type: postrenderer/v1
name: stowage-adopt
version: 0.1.0
runtime: subprocess
runtimeConfig:
  platformCommand:
    - command: stowage
      args: [adopt, --filename=-]
