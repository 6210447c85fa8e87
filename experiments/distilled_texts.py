"""Models of CLINC's texts, distilled from MiniLM, beside the usual starts with at least as much time.

python experiments/distilled_texts.py [hmm] [hclt]

Times are CPU seconds. Those of distillation include the teacher's.
"""

import itertools
import sys
from collections import Counter

import pandas as pd
import torch
import transformers
from table_sets import clinc
from timing import hardware, header, line, spread, timed

from neurosym import pc

TEACHER = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS = 2  # of 0, 2, 4 and 6, the best on validation texts
SEEDS, TEXTS_AT_ONCE = 3, 100
DISTILLED_EPOCHS, USUAL_EPOCHS = 30, 100
COLUMNS, COMMON_TOKENS, PSEUDOCOUNT = 12, 500, 3  # of the HCLTs

tokenizer = transformers.AutoTokenizer.from_pretrained(TEACHER)
teacher = transformers.AutoModel.from_pretrained(TEACHER, num_hidden_layers=LAYERS)
numbers = [
    sorted(tokenizer(list(clinc(split).text)).input_ids, key=len) for split in ("train", "val", "test")
]
# The first token is always the same, and the last one marks the end.
texts = [[tokenizer.convert_ids_to_tokens(row[1:]) for row in rows] for rows in numbers]


@torch.no_grad()
def embedded(rows):
    embeddings = []
    for first in range(0, len(rows), TEXTS_AT_ONCE):
        batch = rows[first : first + TEXTS_AT_ONCE]
        padded = teacher(**tokenizer.pad({"input_ids": batch}, return_tensors="pt")).last_hidden_state
        embeddings += [own[1 : len(row)] for own, row in zip(padded, batch, strict=True)]
    return embeddings


class Chains:
    """HMMs of whole texts, whose usual start is random."""

    sizes = (32, 128)

    def __init__(self, embeddings):
        self.embeddings, (self.train, self.valid, self.test) = embeddings, texts
        self.tokens = sorted({*itertools.chain(*self.train, *self.valid, *self.test)})

    def distilled(self, states, seed):
        first = pc.hmm(self.train, states, tokens=self.tokens, epochs=0)
        return pc.distill(first, self.train, self.embeddings, self.valid, epochs=DISTILLED_EPOCHS, seed=seed)

    def usual(self, states, seed):
        return pc.hmm(
            self.train, states, tokens=self.tokens, valid=self.valid, epochs=USUAL_EPOCHS, seed=seed
        )

    @torch.no_grad()
    def score(self, model, rows):
        return model.log_prob(rows).double().sum().item() / sum(map(len, rows))


class Trees:
    """HCLTs of a table with a column for each of the first tokens, whose usual start is k-means."""

    sizes = (64,)

    def __init__(self, embeddings):
        self.embeddings = torch.nn.utils.rnn.pad_sequence([own[:COLUMNS] for own in embeddings], True)
        common = dict(Counter(itertools.chain(*texts[0])).most_common(COMMON_TOKENS))
        states = pd.CategoricalDtype([*common, "[UNK]", "[PAD]"])

        def cells(row):
            known = [token if token in common else "[UNK]" for token in row]
            return (known + ["[PAD]"] * COLUMNS)[:COLUMNS]

        tables = [pd.DataFrame(map(cells, rows)).add_prefix("token").astype(states) for rows in texts]
        self.train, self.valid, self.test = tables

    def fitted(self, model, epochs, seed):
        pc.fit_em(model, self.train, self.valid, epochs=epochs, pseudocount=PSEUDOCOUNT, seed=seed)
        return model

    def distilled(self, latents, seed):
        start = pc.distill(pc.hclt(self.train, latents), self.train, self.embeddings, epochs=0, seed=seed)
        return self.fitted(start, DISTILLED_EPOCHS, seed)

    def usual(self, latents, seed):
        return self.fitted(pc.hclt(self.train, latents, seed=seed), USUAL_EPOCHS, seed)

    def score(self, model, rows):
        return pc.log_likelihood(model, rows) / COLUMNS


def restarted(job, size, seed, allowance):
    """The best of as many whole runs as begin within the `allowance`, and their seconds."""
    models, spent = [], 0
    while spent < allowance:
        model, seconds = timed(job.usual, size, seed + SEEDS * len(models))
        models.append(model)
        spent += seconds
    return max(models, key=lambda model: job.score(model, job.valid)), spent


torch.set_num_threads(1)
pc.hmm([["a"]], epochs=1)  # loads the kernels
embeddings, teaching = timed(embedded, numbers[0])
print(f"{hardware()}. The teacher takes {teaching:.0f} s.")
header("model", "latents", "distilled, nats a token", "seconds", "usual start", "seconds")
for name in sys.argv[1:] or ["hmm", "hclt"]:
    job = {"hmm": Chains, "hclt": Trees}[name](embeddings)
    for size in job.sizes:
        runs = []
        for seed in range(SEEDS):
            student, seconds = timed(job.distilled, size, seed)
            rival, spent = restarted(job, size, seed, teaching + seconds)
            runs.append((job.score(student, job.test), teaching + seconds, job.score(rival, job.test), spent))
        line(name, size, *map(spread, zip(*runs, strict=True), (3, 0, 3, 0)))
