version: "2"

run:
  allow-serial-runners: true

linters:
  default: standard
  enable:
    - depguard
    - errorlint
    - forbidigo
    - lll
    - misspell
    - unconvert
  settings:
    forbidigo:
      forbid:
        - pattern: ^(unix|syscall)\.(Mount|Unmount|MountSetattr|OpenTree|MoveMount|Fsopen|Fsmount)$
          msg: only internal/host mounts
        - pattern: ^os\.RemoveAll$
          msg: it crosses mounts; use remove.Tree
    lll:
      line-length: 140
      tab-width: 4
    misspell:
      mode: restricted
    depguard:
      # Imports point one way: cli → parts → rules.
      rules:
        everywhere:
          deny:
            - pkg: k8s.io/kubernetes/
              desc: it is not a library
        rules-are-pure:
          files: ["**/internal/rules/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/stowage/stowage/internal/rules
            - github.com/stowage/stowage/internal/api
          deny:
            - pkg: github.com/stowage/stowage
              desc: rules import only other rules
            - pkg: k8s.io/client-go
              desc: rules have no client
            - pkg: sigs.k8s.io/controller-runtime
              desc: rules have no client
            - pkg: os
              desc: rules have no disk
            - pkg: net/http
              desc: rules have no client
        only-main-has-a-command-line:
          files: ["!**/cmd/**", "!**/internal/cli/**"]
          deny:
            - pkg: github.com/stowage/stowage/internal/cli
              desc: parts do not import the command line
            - pkg: github.com/spf13/cobra
              desc: flags belong in internal/cli
        test-support-stays-in-tests:
          files: ["!$test", "!**/internal/testkit/**"]
          deny:
            - pkg: github.com/stowage/stowage/internal/testkit
              desc: it is for tests only
  exclusions:
    rules:
      - linters: [forbidigo]
        path: (_test\.go$|^internal/(host|testkit)/)

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
