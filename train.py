"""Train a GPT, for example `python train.py optim=megatron_fused_adam`. `--help` lists the settings."""

from nemo_optim.training.main import main

if __name__ == "__main__":
    main()
