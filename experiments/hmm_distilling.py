"""HMMs of CLINC's texts, distilled from MiniLM, beside random starts that get at least as much time.

python experiments/hmm_distilling.py [STATES ...]

Times are CPU seconds. Those of distillation include the teacher's.
"""

import itertools
import sys

import torch
import transformers
from table_sets import clinc
from timing import hardware, header, line, spread, timed

from neurosym import pc

TEACHER = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS = 2  # of 0, 2, 4 and 6, the best on validation texts
SEEDS, TEXTS_AT_ONCE = 3, 100

tokenizer = transformers.AutoTokenizer.from_pretrained(TEACHER)
teacher = transformers.AutoModel.from_pretrained(TEACHER, num_hidden_layers=LAYERS)
numbers = {
    split: sorted(tokenizer(list(clinc(split).text)).input_ids, key=len) for split in ("train", "val", "test")
}
# The first token is always the same, and the last one marks the end.
train, valid, test = ([tokenizer.convert_ids_to_tokens(row[1:]) for row in rows] for rows in numbers.values())
tokens = sorted({*itertools.chain(*train, *valid, *test)})


@torch.no_grad()
def embedded(rows):
    embeddings = []
    for first in range(0, len(rows), TEXTS_AT_ONCE):
        batch = rows[first : first + TEXTS_AT_ONCE]
        padded = teacher(**tokenizer.pad({"input_ids": batch}, return_tensors="pt")).last_hidden_state
        embeddings += [own[1 : len(row)] for own, row in zip(padded, batch, strict=True)]
    return embeddings


@torch.no_grad()
def score(model, rows):
    return model.log_prob(rows).double().sum().item() / sum(map(len, rows))


def distilled(states, seed):
    return pc.distill(pc.hmm(train, states, tokens=tokens, epochs=0), train, embeddings, valid, seed=seed)


def restarted(states, seed, allowance):
    """The best of as many whole runs as begin within the `allowance`, and their seconds."""
    models, spent = [], 0
    while spent < allowance:
        model, seconds = timed(
            pc.hmm, train, states, tokens=tokens, valid=valid, seed=seed + SEEDS * len(models)
        )
        models.append(model)
        spent += seconds
    return max(models, key=lambda model: score(model, valid)), spent


torch.set_num_threads(1)
pc.hmm(train[:2], epochs=1)  # loads the kernels
embeddings, teaching = timed(embedded, numbers["train"])
print(f"{hardware()}. The teacher takes {teaching:.0f} s.")
header("states", "distilled, nats a token", "seconds", "random starts", "seconds")
for states in map(int, sys.argv[1:] or [32, 128]):
    runs = []
    for seed in range(SEEDS):
        student, seconds = timed(distilled, states, seed)
        rival, spent = restarted(states, seed, teaching + seconds)
        runs.append((score(student, test), teaching + seconds, score(rival, test), spent))
    line(states, *map(spread, zip(*runs, strict=True), (3, 0, 3, 0)))
