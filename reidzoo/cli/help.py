"""The text of `--help`. This module imports nothing, so that help prints immediately."""

OVERVIEW = """\
reidzoo: re-identification, which is finding the same person or vehicle across cameras.

usage: reidzoo COMMAND key=value ...

Train and compare models:
  list       list the available models, datasets and other components
  inspect    check a dataset for problems before training
  train      train a model, then evaluate it
  evaluate   score a trained model, or stored features, on a dataset
  benchmark  train and evaluate every combination of several settings
  download   fill the cache with the weights that jobs need, so that they run offline
  report     write result tables and an HTML page from finished runs
  keypoints  detect body keypoints in a dataset, for models that read poses

Use a trained model:
  embed      write the features of images or sentences to a file
  index      create or update a searchable gallery of images
  search     find the best matches for an image or a sentence in a gallery
  calibrate  compute the score below which a search answers "no match"
  export     convert a model to ONNX

To try it without a dataset (a few minutes on a CPU):
  reidzoo train model=gltt dataset=demo preset=small

Every command takes plugins=MODULE, which loads your own models, losses or datasets without installing them.
Run `reidzoo COMMAND --help` for examples and keys, or `reidzoo --version` for the version.
"""

_DATASET_KEYS = """\
  dataset=NAME          one of `reidzoo list datasets`; folder and table read your own images
  dataset.root=PATH     the dataset's location; default: its directory under $REIDZOO_DATA or ./data"""

_CAMERA_KEY = """\
  dataset.camera=REGEX  for dataset=folder: its group captures the camera in each file name.
                        dataset.camera=folder takes the camera from each image's directory instead"""

_HOLDOUT_KEY = "  dataset.holdout=N     test on N training identities, to tune without using the test split"

_TEST_DATASETS_KEY = "  test.datasets=[A,B]   further datasets to evaluate on"

_DEVICE_KEYS = """\
  device=auto           or cpu, cuda, cuda:1
  precision=auto        bf16 or fp16 where the hardware supports it; fp32 disables mixed precision"""

_PLUGINS_KEY = (
    "  plugins=A,B           modules in the working directory, or .py files, that register your own components"
)

_RUN_KEYS = f"""\
  output=DIRECTORY      default: a new directory under ./runs. Existing results are never overwritten
{_DEVICE_KEYS}
  pictures=false        true also plots distances, t-SNE, ranked lists and attention maps
{_PLUGINS_KEY}
  --cfg job             print the value of every setting, and exit"""

_WEIGHTS_KEY = "  weights=PATH          a run directory, a checkpoint file, or hf:owner/name"

_EXTRACTOR_KEYS = f"""\
  model=NAME            optional: the architecture of weights=. model.* settings may follow
{_DEVICE_KEYS}
  compile=true          on a CPU, compile the model and cache it, so that later commands start faster
  keypoints=coco        the pose detector's weights, for a model that reads poses
{_PLUGINS_KEY}"""

_SKIPPED_IMAGES = "Unreadable images are listed and skipped, and the exit status is then 2."

# A key's value is its default, or a placeholder in capitals.
COMMAND_HELP = {
    "train": f"""\
Train a model with its paper's recipe, then evaluate it on the test split.
The output directory gets model.safetensors, metrics.json, config.yaml and the logs.

Examples:
  reidzoo train model=gltt dataset=demo preset=small
  reidzoo train model=gltt dataset=market1501 dataset.root=~/data output=runs/gltt
  reidzoo train model=bot dataset=table dataset.root=crops.csv model.backbone=resnet34
  reidzoo train resume=runs/gltt

Keys:
  model=NAME            one of `reidzoo list models`, or the path of a recipe's .yaml file
  preset=paper          or small: the same method with a backbone and image size for a laptop's CPU
{_DATASET_KEYS}
{_HOLDOUT_KEY}
  model.backbone=NAME   a timm model name
  model.pretrained=true false starts from random weights; a path loads the backbone from that file
  model.image_size=[H,W]
                        the input height and width, such as [256,128]
  weights=PATH          fine-tune this run or checkpoint
  resume=DIRECTORY      continue a run from its last checkpoint
  resume=auto           start, resume, or do nothing if the run is finished; it needs output=
  train.epochs=N        the total number of epochs; the stages and the schedule are scaled to fit
  train.max_steps=N     the maximum number of steps in each stage
  train.batch_size=N    the batch size, summed over all processes
  train.validation=N    hold out N training identities, and keep the epoch that scores best on them
  train.datasets=[A,B]  train on these datasets, and use dataset= only for testing
  train.loggers=[A,B]   any of tensorboard (the default), wandb and mlflow
  train.activation_checkpointing=true
                        use less memory, for the same result
{_TEST_DATASETS_KEY}
  optimizer.lr=RATE     the learning rate
  losses.NAME=false     disable a loss term; augment.NAME=false disables an augmentation
  seed=0                the random seed
{_RUN_KEYS}

Ctrl-C saves a checkpoint and stops. For several GPUs: torchrun --nproc-per-node 4 -m reidzoo train ...
""",
    "evaluate": f"""\
Score a trained model, or stored features, on a dataset's test split.
It prints rank-k accuracy, mAP and mINP, and writes them to metrics.json.

Examples:
  reidzoo evaluate weights=runs/gltt dataset=market1501
  reidzoo evaluate model=osnet_x0_25 weights=torchreid_checkpoint.pth dataset=market1501
  reidzoo evaluate features=features.npz dataset=market1501

Keys:
  weights=PATH          a run directory, hf:owner/name, or a checkpoint of reidzoo or another project
  model=NAME            optional: the architecture of weights=
  features=FILE         instead of weights=: an .npz file with `features` and `paths`, as `reidzoo embed` writes;
                        or an .npz or .mat file with query and gallery features and labels, without dataset=
{_DATASET_KEYS}
{_HOLDOUT_KEY}
{_TEST_DATASETS_KEY}
  test.metric=cosine    or euclidean, or dot; a model's recipe may have another default
  rerank=none           or k_reciprocal, aqe, ker; the scores without re-ranking are reported too
  test.flip=false       true averages the features of each image and its mirror image
  test.batch_size=N     default: chosen for the device
  test.ap=plain         or trapezoid, the average precision of Market-1501's MATLAB code
{_RUN_KEYS}
""",
    "benchmark": f"""\
Train and evaluate every combination of the comma-separated values, then write a report.
Repeating the command runs only what is missing or has changed. The exit status is 2 if a run failed.
Start the same command in several processes to share the runs.

Examples:
  reidzoo benchmark model=vit,transreid,gltt dataset=market1501,msmt17 seed=0,1,2
  reidzoo benchmark weights=runs/a,runs/b dataset=market1501,msmt17
  reidzoo benchmark weights=runs/sweep dataset=msmt17 output=runs/transfer
  reidzoo benchmark sweep=gltt_ablation dataset=market1501

Keys:
  KEY=A,B,C             any key of `reidzoo train`, with one value or several
  sweep=NAME            one of `reidzoo list sweeps`, or the path of a sweep's .yaml file
  weights=A,B           evaluate these checkpoints, or every run of a finished sweep; job=train fine-tunes them
  baseline=ROW          the table row that the others are compared with; default: the first
  output=runs/benchmark the directory for the runs and the report
{_TEST_DATASETS_KEY}
  shard=I/N             take only every Nth run, from index I, which starts at 0
  launcher=NAME         local: one worker for each local GPU. slurm: a job array; see docs/cluster.md
  launcher.KEY=VALUE    partition, timeout_min, gpus_per_node, cpus_per_task, mem_gb, array_parallelism,
                        max_num_timeout, setup or additional_parameters
  train.keep_optimizer_state=true
                        keep what extending a finished run needs
{_PLUGINS_KEY}
  --plan                validate the settings, print the planned runs and the weights that the cache lacks, and exit.
                        With HF_HUB_OFFLINE=1, missing weights give the exit status 2
""",
    "download": f"""\
Download every weight file that some models or a sweep need, so that their jobs run with HF_HUB_OFFLINE=1.
The files go to the caches under $HF_HOME and $TORCH_HOME, which those jobs must share. No dataset is read.

Examples:
  reidzoo download model=gltt,bot
  reidzoo download model=bot preset=small model.backbone=resnet18.tv_in1k,resnet34.tv_in1k
  reidzoo download sweep=gltt_ablation

Keys:
  model=A,B             the models whose pretrained weights to download
  weights=hf:OWNER/NAME a checkpoint on the Hugging Face Hub
  sweep=NAME            one of `reidzoo list sweeps`, or the path of a sweep's .yaml file
  KEY=A,B,C             any other key of `reidzoo benchmark`, such as preset= or model.backbone=
{_PLUGINS_KEY}
""",
    "report": """\
Summarize every run below a directory in results.csv, results.md, results.tex, report.html and figures/.

Examples:
  reidzoo report runs=runs/benchmark baseline=vit
  reidzoo report runs=runs/benchmark columns=mAP,rank1 plot=optimizer.lr

Keys:
  runs=DIRECTORY        searched at any depth
  baseline=ROW          the table row that the others are compared with; default: each table's first
  columns=rank1,mAP     any of rank1, rank5, rank10, rank20, mAP, mINP, parameters, gflops, images_per_second
                        and peak_memory_gb
  latex_labels=FILE     a YAML file that maps a row's label to the LaTeX that replaces it in results.tex
  plot=KEY,KEY          plot a metric against each of these settings, as PDF and SVG
  plot_metric=mAP       the metric of those plots
  compare=RUN,RUN       draw two runs' ranked lists side by side; each is a run directory or a row's label
  queries=0,1,2,3       the queries of compare=, as indices or file names
  output=DIRECTORY      default: the same as runs=
  pictures=true         false leaves the runs' plots, and so the dataset's images, out of the page
""",
    "list": """\
List the names that commands accept, with a summary of each.

Examples:
  reidzoo list
  reidzoo list losses samplers

Categories:
  models, datasets      the values of model= and dataset=; both are listed by default
  losses, samplers, augmentations
                        the components of a recipe
  rerank, sweeps        the values of rerank= and sweep=
  papers                the scores that each model's paper reports
""",
    "inspect": f"""\
Check a dataset for unreadable files, images or identities that are in both training and test, queries
without a match, and identities with one image. It also draws a sample of augmented training images.
The exit status is 2 if a run would fail, or would be tested on its training images.

Examples:
  reidzoo inspect dataset=folder dataset.root=my_crops 'dataset.camera=_c(\\d+)'
  reidzoo inspect dataset=table dataset.root=crops.csv model=gltt preset=small

Keys:
{_DATASET_KEYS}
{_CAMERA_KEY}
{_HOLDOUT_KEY}
  model=NAME            or weights=PATH: also check this recipe. Any key of `reidzoo train` may follow
  output=FILE.png       the sample of augmented images; default: a new file under ./runs
""",
    "keypoints": f"""\
Detect the body keypoints in a dataset's images with torchvision's Keypoint R-CNN, and write them to a file.
A model that reads poses needs that file for training and evaluation.

Examples:
  reidzoo keypoints dataset=cuhk_pedes output=poses.npz
  reidzoo train model=galm dataset=cuhk_pedes dataset.keypoints=poses.npz

Keys:
{_DATASET_KEYS}
  output=keypoints.npz  the file to create; it must not exist
  weights=coco          the detector's weights: coco downloads them, a path loads them, random is for testing
  device=auto           or cpu, cuda, cuda:1
""",
    "embed": f"""\
Extract a unit-length feature vector for each image or sentence, and write the arrays `features` and `paths`
to a NumPy .npz file. {_SKIPPED_IMAGES}

Examples:
  reidzoo embed weights=runs/gltt images=crops output=features.npz
  reidzoo embed weights=runs/dual_path sentences=captions.txt output=captions.npz

Keys:
{_WEIGHTS_KEY}
  images=PATH           a directory, which is searched at any depth, or one file
  text="SENTENCE"       instead of images=, for a text-to-image model
  sentences=FILE        instead of images=: a text file with one sentence on each line
  output=features.npz   the file to create; it must not exist
  modality=visible      or infrared: the modality of the images
{_EXTRACTOR_KEYS}
""",
    "index": f"""\
Create or update a gallery: one file with the features of your images and a copy of the model, for
`reidzoo search`. {_SKIPPED_IMAGES}

Examples:
  reidzoo index weights=runs/gltt images=crops output=crops.gallery
  reidzoo index gallery=crops.gallery images=more_crops remove=crops/day1

Keys:
{_WEIGHTS_KEY}; not needed with gallery=
  output=FILE           the gallery to create; it must not exist
  gallery=FILE          an existing gallery to update
  images=PATH           a directory or file to add. Only new and changed files are encoded
  missing=error         if indexed files under images= no longer exist: drop removes them, keep keeps them
  features=FILE         add the output of `reidzoo embed`, which must come from the same model
  remove=PATH           remove a file, or everything below a directory, from the gallery
  approximate=BOOL      true makes searches of a large gallery faster, but they can miss a match;
                        false makes them exact again, as in a new gallery
  recall=0.95           the fraction of the ten best matches that approximate search must find
  modality=visible      or infrared: the modality of the images
{_EXTRACTOR_KEYS}
""",
    "search": f"""\
List the gallery images that best match an image or a sentence. If the gallery is calibrated, only scores above
its threshold are listed, and the answer may be "No match".

Examples:
  reidzoo search gallery=crops.gallery image=query.jpg top=5 output=matches.png
  reidzoo search gallery=crops.gallery text="a man in a red coat" format=json

Keys:
  gallery=FILE          the output of `reidzoo index`
  image=FILE            the query image
  text="SENTENCE"       instead of image=, for a gallery that was built with a text-to-image model
  top=10                the maximum number of matches
  threshold=auto        the calibrated threshold; or a score; or none to list the nearest images
  format=table          or json: a list of {{"path", "score"}} objects, best first
  output=FILE.png       also draw the query beside its matches
  modality=visible      or infrared: the modality of the query image
  weights=PATH          optional: the gallery's model, whose threshold applies if the gallery has none
{_EXTRACTOR_KEYS}
""",
    "calibrate": f"""\
Compute the score threshold below which a search answers "No match", from a labeled dataset's test split.
It is valid for this model on footage like the dataset's, and depends on the gallery's size.
It is stored beside the weights, and galleries created afterwards copy it. For an existing gallery, use gallery=.

Examples:
  reidzoo calibrate weights=runs/gltt dataset=folder dataset.root=my_crops rate=0.05
  reidzoo calibrate gallery=crops.gallery dataset=table dataset.root=crops.csv

Keys:
{_WEIGHTS_KEY}
  gallery=FILE          instead of weights=: calibrate the gallery's model, and store the threshold in the gallery
{_DATASET_KEYS}
{_CAMERA_KEY}
  dataset.test_share=F  the fraction of your dataset's identities to use; 1 if the model was not trained on it
{_HOLDOUT_KEY}
  rate=0.01             the false-match rate: the fraction of searches for an absent identity that return a match
  images_each=1         images per identity in your galleries. 1 is safe for any; the true number finds more matches
  output=DIRECTORY      store the threshold in this new directory, with a copy of the model
  store=true            false only prints the thresholds
{_EXTRACTOR_KEYS}
""",
    "export": f"""\
Convert a model to an ONNX file that maps a batch of any size to unit-length features. The file is checked
against PyTorch before it is written, and its metadata describes the preprocessing.

Examples:
  reidzoo export weights=runs/gltt output=model.onnx
  reidzoo export weights=runs/gltt target=ultralytics output=reid.onnx

Keys:
{_WEIGHTS_KEY}
  output=model.onnx     the file to create; it must not exist
  target=plain          or boxmot, or ultralytics: the program that will load the file. Each scales its input
                        differently, and a file for another target gives worse features without an error
  modality=visible      or infrared, or text: the input that the file encodes
  channels=rgb          or bgr: the channel order of the input
  model=NAME            optional: the architecture of weights=. model.* settings may follow
{_PLUGINS_KEY}
""",
}
