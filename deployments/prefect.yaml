# From the repository's root:
#   prefect --no-prompt deploy --all --prefect-file deployments/prefect.yaml
name: cargo-pipelines

# With no `pull` step, workers run the code from the folder where it was deployed. For workers on other
# machines, add a `git_clone` step, and give the flows URLs such as s3://… for their inputs and folders.

definitions:
  common: &common
    work_pool: {name: cargo}
  # A second run waits its turn. Cancelling it instead could drop the run that stops the monitor.
  one_at_a_time: &one_at_a_time {limit: 1, collision_strategy: ENQUEUE}

deployments:
  - <<: *common
    name: weekly
    entrypoint: flows/research.py:research
    concurrency_limit: *one_at_a_time
    schedules: [{cron: "0 6 * * 1", timezone: UTC}]
    parameters: {accounts: flows/examples/accounts.csv}

  - <<: *common
    name: nightly
    entrypoint: flows/classification.py:classification
    concurrency_limit: *one_at_a_time
    schedules: [{cron: "0 2 * * *", timezone: UTC}]
    parameters: {leads: flows/examples/leads.csv}

  - <<: *common
    name: nightly
    entrypoint: flows/enrichment.py:enrichment
    concurrency_limit: *one_at_a_time
    schedules: [{cron: "0 3 * * *", timezone: UTC}]

  - <<: *common
    name: every-15-minutes
    entrypoint: flows/heartbeat.py:heartbeat
    concurrency_limit: *one_at_a_time
    schedules: [{cron: "*/15 * * * *", timezone: UTC}]

  - <<: *common
    name: on-demand
    entrypoint: deployments/fan_out.py:fan_out
    concurrency_limit: *one_at_a_time

  - <<: *common
    name: worker
    entrypoint: deployments/fan_out.py:share
