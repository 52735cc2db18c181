# After an edit, run `prefect --no-prompt deploy --all` in this folder.
#
# Each schedule starts paused, since its runs spend credits. Set `active: true` here to turn one on.
#
# With no `pull` step, workers run the code from this folder. For workers on other machines, add a `git_clone`
# step, and give the flows URLs such as s3://… for their inputs and folders.
