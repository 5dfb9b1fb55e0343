# Written by tcri fit.
seed_everything: 0
model:
  class_path: tcri_lightning.TCRI
  init_args:
    recipe: robust
    schedule: split
    share_trunk: false
    backbone_args:
      width: 4
data:
  class_path: tcri_lightning.Table
  init_args:
    path: chain.csv
    target: y
    env: site
    test_envs:
    - west
    batch_size: 16
    val_fraction: 0.2
    num_workers: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  logger: false
  fast_dev_run: false
  max_steps: 24
  overfit_batches: 0.0
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  enable_model_summary: false
  accumulate_grad_batches: 1
  inference_mode: true
  use_distributed_sampler: true
  detect_anomaly: false
  barebones: false
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  enable_autolog_hparams: true
