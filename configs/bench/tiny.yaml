# A task for the suite's random models, whose words are w0, w1, w2 and so on.
precision: fp32
data:
  train:
    - {prompt: w10 w11}
    - {prompt: w20 w21 w22}
    - {prompt: w30 w31 w32 w33}
    - {prompt: w40 w41 w42 w43 w44}
    - {prompt: w50 w51 w52 w53 w54 w55}
    - {prompt: w60 w61 w62 w63 w64 w65 w66}
    - {prompt: w70 w71 w72 w73 w74 w75 w76 w77}
    - {prompt: w80 w81 w82 w83 w84 w85 w86 w87 w88}
reward:
  - {function: "reward.py:high_words"}
collect: {n_prompts: 8, answers_per_question: 8, max_new_tokens: 4}
learn:
  learning_rate: 1.0e-2
  overlong_penalty: 0  # every answer runs to the limit
eval: {freq: 0}
log: {ignore_warnings: [truncation]}
