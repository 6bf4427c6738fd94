"""The parts of the fast path. They run inside stock Hugging Face models, and need no compiler.

packing.py    Lays a micro-batch out as one sequence, with no padding and each prompt once.
attention.py  Attention over that layout, and how it replaces a stock model's own.
flash.py      The same attention on a GPU's variable-length flash kernel.
head.py       Log-probs, entropy and their gradients, without ever holding all the logits.
layers.py     Linear, norm, MLP and embedding layers that keep fewer activations.
matmul.py     The fastest matrix multiplication for each kind of CPU.
"""
