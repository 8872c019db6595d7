# For an agent that reads code and never prompts. Nothing reaches the project or the network.
# An allowed program can still write inside the sandbox, as `git diff --output=f` does.
policy:
  default: deny
  commands:
    allow: ["ls *", "cat *", "head *", "tail *", "wc *", "grep *", "git status *", "git diff *", "git log *", "git show *", "git blame *"]
  capabilities: {file_write: deny, network: deny, apply: deny}
