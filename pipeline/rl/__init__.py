"""The parts of `rl-finetune`: PPO on a numeric copy of a student, whose result is distilled back into the student."""
