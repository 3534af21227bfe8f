summary: "GNA-RNN: text to image, by an LSTM whose words attend to visual units"
task: text
model: {name: gna_rnn, backbone: vgg16.tv_in1k, image_size: [256, 256], border: 16}
augment:
  crop: {padding: 16} # with the model's border, a random 224 x 224 crop
train: {batch_size: 64} # 32 matching pairs; with three negatives each, that is the paper's 128 pairs
stages:
  identities: # its settings are our choice
    epochs: 20
    sampler: {name: random}
    optimizer: {name: sgd, lr: 1.0e-3}
    losses: {id: {name: cross_entropy, input: features, bias: true, init_std: 0.01}}
  main:
    epochs: 50 # our choice
    freeze: [backbone]
    sampler: {name: pairs}
    optimizer: {name: adam, lr: 4.0e-4, momentum: 0.8, clip: 5} # as the authors' code; the paper says SGD
    losses: {match: {name: match}}

presets:
  small:
    model:
      {backbone: resnet18.tv_in1k, image_size: [128, 64], border: 0, word_width: 64, hidden: 64, units: 128, dropout: 0.1}
    augment: {crop: {padding: 5}, flip: {}}
    stages:
      identities:
        epochs: 3
        optimizer: {name: adamw, lr: 1.0e-3, weight_decay: 0.05, decay_vectors: false}
        schedule: {name: cosine, warmup: 0.5, every: step}
      main:
        epochs: 12
        optimizer: {lr: 5.0e-3}
        schedule: {name: cosine, every: step}
