# Arithmetic on numbers too large to guess, with a calculator behind an MCP server. The problems are generated.
# So small a model must first be shown the form of a call: scripts/learn_calculator.py does that, and then runs this.
algorithm: grpo
max_iter: 10
model:
  actor: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: "problems.py:train"
  eval: "problems.py:held_out"
env:
  mcp:
    calculator: {command: "${PYTHON}", args: [server.py]}
  max_turns: 2
reward:
  - {function: "problems.py:correct"}
collect: {n_prompts: 5, answers_per_question: 4, max_new_tokens: 48}
learn: {learning_rate: 2.0e-5, kl_penalty_weight: 0}
