"""The torch backend: training through accelerate and PEFT."""
