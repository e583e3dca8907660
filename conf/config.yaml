# nemo_optim/training/config/schema.py has the types, and the defaults that are not given here.
defaults:
  - schema
  - _self_
  - optim: megatron_fused_adam
  - model: tiny
  - data: text
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# Shared by every optimizer. The files in optim/ add the name and that optimizer's own options.
optim:
  lr: 1e-3
  max_norm: ${trainer.gradient_clip_val}
  sched:
    name: CosineAnnealing
    warmup_steps: 20
    min_lr: 0.0

hydra:
  # The trainer makes the run folder itself, once the settings have passed its checks.
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${sweep_folder:${exp_manager.explicit_log_dir},${exp_manager.resume_if_exists},${exp_manager.exp_dir},${exp_manager.name}}
    # The hash keeps a job from resuming a different job that had the same number in an earlier sweep.
    subdir: ${hydra.job.num}_${digest:${hydra.overrides.task}}
  callbacks:
    sweep:
      _target_: nemo_optim.training.reporting.sweep.Sweep
  help:
    template: |
      Train a GPT with megatron-core and an optimizer from NeMo's registry.

      Change a setting with key=value, add an optimizer option with +optim.key=value,
      and sweep with -m key=a,b. --cfg job prints the settings without training.

      Groups (group=choice):

      $APP_CONFIG_GROUPS
      Settings:

      $CONFIG
