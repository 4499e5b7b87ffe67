"""Runs the benchmark's Trainer job with further TrainingArguments, and prints its round trips a step."""

import ast
import sys
from pathlib import Path
from typing import Any

import transformers

sys.path.insert(0, str(Path(__file__).parents[3] / "bench"))
import everyday_jobs

stock = transformers.TrainingArguments.__init__


def with_changes(*arguments: Any, **keywords: Any) -> Any:
    return stock(*arguments, **keywords | ast.literal_eval(sys.argv[1]))


transformers.TrainingArguments.__init__ = with_changes
timing = everyday_jobs.trainer_lora()
print(timing.ms, timing.check, (timing.counts or {})["round_trips"])
