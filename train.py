"""Train a GPT, for example `python train.py optim=megatron_fused_adam`. `--help` lists the settings."""

from nemo_optim.cli import train

if __name__ == "__main__":
    train()
