# An example for .github/workflows. In another repository, `uses` names vmrun's, as OWNER/vmrun/ci@COMMIT.
name: test
on: pull_request_target
permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      # On this event, that is the base branch. The pull request is never checked out on the runner.
      - uses: actions/checkout@v7
      - uses: ./ci
        with:
          command: npm ci && npm test
          options: --timeout 20m
