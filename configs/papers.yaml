# Published figures, as [rank-1, mAP] in percent, without re-ranking. None is measured by reidzoo.
# A report shows one only beside runs with exactly this dataset, protocol and variant, on all its queries.
# With `metric: euclidean`, runs on those benchmarks are also scored by Euclidean distance.
titles: # of datasets, as papers print them
  market1501: Market-1501
  dukemtmc: DukeMTMC-reID
  msmt17: MSMT17
  cuhk03: CUHK03-NP
  sysu: SYSU-MM01
  regdb: RegDB
  llcm: LLCM
  veri776: VeRi-776
  vehicleid: VehicleID
  veri_wild: VERI-Wild
  cuhk_pedes: CUHK-PEDES
  icfg_pedes: ICFG-PEDES
  rstpreid: RSTPReid
  flickr30k: Flickr30k
  coco: COCO

benchmarks:
  market: {dataset: market1501, protocol: cross_camera, variant: "", queries: 3368}
  duke: {dataset: dukemtmc, protocol: cross_camera, variant: "", queries: 2228}
  msmt: {dataset: msmt17, protocol: cross_camera, variant: V1, queries: 11659}
  msmt_train_only: {dataset: msmt17, protocol: cross_camera, variant: "V1, train only", queries: 11659}
  cuhk03: {dataset: cuhk03, protocol: cross_camera, variant: detected, queries: 1400}
  veri: {dataset: veri776, protocol: cross_camera, variant: "", queries: 1678}
  sysu_all: {dataset: sysu, protocol: all_search, variant: "agw draw, single-shot", queries: 3803}
  sysu_indoor: {dataset: sysu, protocol: indoor, variant: "agw draw, single-shot", queries: 3803}
  regdb_v2i: {dataset: regdb, protocol: v2i, variant: "mean of 10 trainings", queries: 2060}
  regdb_i2v: {dataset: regdb, protocol: i2v, variant: "mean of 10 trainings", queries: 2060}
  llcm_v2i: {dataset: llcm, protocol: v2i_deen, variant: "", queries: null}
  llcm_i2v: {dataset: llcm, protocol: i2v, variant: "", queries: 7166}
  pedes: {dataset: cuhk_pedes, protocol: text_to_image, variant: "", queries: 6156}

papers:
  bot:
    source: the Bag of Tricks authors' results
    figures: {market: [94.5, 85.9], duke: [86.4, 76.4]}
  osnet_x1_0:
    source: torchreid's results, from ImageNet weights, by Euclidean distance
    metric: euclidean
    figures: {market: [94.2, 82.6], duke: [87.0, 70.2], msmt_train_only: [74.9, 43.8]}
  osnet_x0_75:
    source: torchreid's results, from ImageNet weights, by Euclidean distance
    metric: euclidean
    figures: {market: [93.7, 81.2], duke: [85.8, 69.8], msmt_train_only: [72.8, 41.4]}
  osnet_x0_5:
    source: torchreid's results, from ImageNet weights, by Euclidean distance
    metric: euclidean
    figures: {market: [92.5, 79.8], duke: [85.1, 67.4], msmt_train_only: [69.7, 37.5]}
  osnet_x0_25:
    source: torchreid's results, from ImageNet weights, by Euclidean distance
    metric: euclidean
    figures: {market: [91.2, 75.0], duke: [82.0, 61.4], msmt_train_only: [61.4, 29.5]}
  vit:
    source: He et al., ICCV 2021
    figures: {market: [94.7, 86.8], msmt: [81.8, 61.0], duke: [88.8, 79.3], veri: [96.5, 78.2]}
  transreid:
    source: He et al., ICCV 2021, with overlapping patches, and on VeRi-776 with viewpoint labels
    figures: {market: [95.2, 88.9], msmt: [85.3, 67.4], duke: [90.7, 82.0], veri: [97.1, 82.0]}
  dcformer:
    source: Li et al., AAAI 2023, at 384 x 128
    figures: {market: [96.0, 90.6], msmt: [86.9, 70.7]}
  gltt:
    source: the GLTT paper
    figures: {market: [96.12, 90.85], msmt: [86.95, 70.97], duke: [91.83, 83.68], cuhk03: [80.73, 78.45]}
  agw:
    source: AGW's authors' results, and on LLCM its owners'; the best epoch on the test split
    figures:
      sysu_all: [47.50, 47.65]
      sysu_indoor: [54.17, 62.97]
      regdb_v2i: [70.05, 66.37]
      llcm_v2i: [63.72, 47.21]
      llcm_i2v: [49.13, 55.80]
  deen:
    source: DEEN's authors' revised results; the best epoch on the test split
    figures: {llcm_v2i: [69.21, 55.52], llcm_i2v: [55.52, 62.07]}
  gle:
    source: the GLE paper
    figures:
      sysu_all: [78.9, 76.1]
      sysu_indoor: [86.0, 88.1]
      regdb_v2i: [94.9, 90.5]
      regdb_i2v: [90.2, 89.2]
      llcm_v2i: [71.6, 56.9]
      llcm_i2v: [57.7, 64.4]
  resnet50_lml:
    source: the large-margin paper, which counts 1,664 queries where the dataset has 1,678
    figures: {veri: [96.43, null]}
  gna_rnn:
    source: Li et al., CVPR 2017, as tabulated in Jarr0d/ViTAA; their script uses 6,148 of the 6,156 captions
    figures: {pedes: [19.05, null]}
  dual_path:
    source: Zheng et al., 2020, as tabulated in Jarr0d/ViTAA
    figures: {pedes: [44.40, null]}
  galm:
    source: Jing et al., 2018, as tabulated in Jarr0d/ViTAA
    figures: {pedes: [54.12, null]}
