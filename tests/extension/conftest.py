collect_ignore = ["data"]  # importing an old program would register its kinds
