# `goreleaser release --snapshot --clean` builds everything into dist/ and
# publishes nothing. See docs/contributing.md.
version: 2
project_name: stowage

builds:
  - main: ./cmd/stowage
    env:
      - CGO_ENABLED=0
    flags:
      - -trimpath
    ldflags:
      - -s -w -X github.com/stowage/stowage/internal/version.release=v{{ .Version }}
    mod_timestamp: "{{ .CommitTimestamp }}"
    targets:
      - linux_amd64
      - linux_arm64
      - darwin_amd64
      - darwin_arm64
      - windows_amd64

archives:
  - formats: [tar.gz]
    format_overrides:
      - goos: windows
        formats: [zip]
    files:
      - LICENSE
      - README.md
      - docs
      - deploy
      - examples

checksum:
  name_template: checksums.txt

krews:
  - name: stowage
    homepage: https://github.com/stowage/stowage
    url_template: https://github.com/stowage/stowage/releases/download/{{ .Tag }}/{{ .ArtifactName }}
    short_description: Explain why a claim, volume or pod is stuck
    description: |
      Says why a PersistentVolumeClaim, a PersistentVolume or a pod's volume is
      stuck, and what to do about it: kubectl stowage explain pvc/data.
      It only reads, and needs nothing installed in the cluster.
    # The manifest is attached to the release instead of pushed to an index.
    skip_upload: true

release:
  github:
    owner: stowage
    name: stowage
  draft: true
  extra_files:
    - glob: dist/krew/stowage.yaml
