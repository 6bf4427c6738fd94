# Question answering with a search engine, in the form of Search-R1 (Jin et al. 2025). The few passages and questions
# here are made up, to show the files' form. Bring your own:
#   ding-rlhf train search env.paths.passages=corpus.jsonl data.train=train.parquet data.eval=test.parquet
algorithm: grpo
max_iter: 20
system_prompt: >-
  To look something up, write <search>your query</search>. The results come between <information> and </information>.
  When you know the answer, write it in a few words as <answer>your answer</answer>.
model:
  actor: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: true
data:
  train: questions.jsonl
env:
  paths: {passages: passages.jsonl}
  mcp:
    search:
      command: "${PYTHON}"
      args: [server.py, "${passages}", --top, "${SEARCH_TOP:-3}"]
      env: {PYTHONPATH: "${PYTHONPATH:-}"}
  start_timeout: 600  # the index is built at the start
  parser: "calls.py:searches"
  describe_tools: false
  inline_results: "\n\n<information>{result}</information>\n\n"
  max_turns: 3
reward:
  - {function: "reward.py:exact_match"}
collect: {n_prompts: 4, answers_per_question: 4, max_new_tokens: 64, stop_strings: ["</search>", "</answer>"]}
eval: {freq: 10, temperature: 0}
