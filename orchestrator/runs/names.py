"""The files by which a run's folder is known and read."""

RECORD_FILE, SWEEP_FILE, METRICS_FILE = "record.json", "sweep.json", "metrics.jsonl"
PREDICTIONS_FILE, REGRESSION_FILE = "predictions.jsonl", "regression.jsonl"
JUDGE_FILE = "judge.jsonl"
MARKERS = {RECORD_FILE, SWEEP_FILE}
# Also what `chat` reads the trained system prompt from.
TRAIN_TOKENS = "tokens/train.arrow"
# An export is compared with the run on these.
VALIDATION_TOKENS = "tokens/validation.arrow"
