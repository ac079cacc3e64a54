name: vmrun pr
description: Run a pull request in a microVM, with none of the runner's files or credentials.

inputs:
  command:
    description: The shell command line to run on the pull request's files.
    required: true
  pull-request:
    description: Its number, URL or ref. By default it is the event's own commit, whatever has been pushed since.
    default: ${{ github.event.pull_request.head.sha }}
  base:
    description: The branch that it is meant for.
    default: ${{ github.event.pull_request.base.ref || 'HEAD' }}
  options:
    description: More options for `vmrun pr`, separated by spaces.
    default: ''

runs:
  using: composite
  steps:
    - name: Name the cache, by the month and by vmrun's version
      id: cache
      shell: bash
      run: echo "key=$(date +%Y-%m)-$(sha256sum <"$GITHUB_ACTION_PATH/../Cargo.lock" | cut -c-16)" >>"$GITHUB_OUTPUT"
    - name: Restore vmrun and its images
      uses: actions/cache@v5
      with:
        # A template is of no use after the host has booted again.
        path: |
          ${{ runner.temp }}/vmrun/bin
          ${{ runner.temp }}/vmrun/vmrun/blobs
          ${{ runner.temp }}/vmrun/vmrun/records
        key: vmrun-${{ steps.cache.outputs.key }}-${{ hashFiles('vmrun.toml') }}
    - name: Install vmrun
      shell: bash
      working-directory: ${{ github.action_path }}/..
      run: |
        [[ -x $RUNNER_TEMP/vmrun/bin/vmrun ]] || cargo install --locked --path cli --root "$RUNNER_TEMP/vmrun"
        [[ -w /dev/kvm ]] || sudo chown "$USER" /dev/kvm
    - name: Run the pull request
      shell: bash
      env:
        PULL_REQUEST: ${{ inputs.pull-request }}
        BASE: ${{ inputs.base }}
        COMMAND_LINE: ${{ inputs.command }}
        OPTIONS: ${{ inputs.options }}
        VMRUN_CACHE: ${{ runner.temp }}/vmrun
      run: |
        read -ra options <<<"$OPTIONS"
        PATH=$VMRUN_CACHE/bin:$PATH "$GITHUB_ACTION_PATH/run-pr.sh" "$PULL_REQUEST" "$COMMAND_LINE" --base "$BASE" "${options[@]}"
