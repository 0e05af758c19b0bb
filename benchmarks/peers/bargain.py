"""BARGAIN's cascade on stored answers. It prints each seed's rows escalated and agreement.

python bargain.py ANSWERS.npz AGREE SEEDS
"""

import json
import sys
from typing import Any

import numpy as np
from BARGAIN import BARGAIN_A, Oracle, Proxy  # type: ignore[import-not-found]

stored = dict(np.load(sys.argv[1]))
small, large, confidence = (stored[name] for name in ("small", "large", "confidence"))


class Small(Proxy):  # type: ignore[misc]
    def get_preds_and_scores(self, places: Any, records: Any) -> tuple[Any, Any]:
        return small[places], confidence[places]  # its last call has the records of other places


class Large(Oracle):  # type: ignore[misc]
    def get_pred(self, records: Any, places: Any = None) -> Any:
        return large[records]

    def is_answer_correct(self, places: Any, records: Any, answers: Any) -> Any:
        return large[records] == answers


for seed in range(int(sys.argv[3])):
    cascade = BARGAIN_A(Small(), Large(), float(sys.argv[2]), delta=0.05, verbose=False, seed=seed)
    labels, escalated = cascade.process(np.arange(len(small)), return_oracle_usage=True)
    print(json.dumps([sum(escalated), float(np.mean(labels == large))]))
