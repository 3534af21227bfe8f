summary: "GLE's main tables: against AGW and DEEN, on three visible-infrared datasets"
grid:
  dataset: [sysu, regdb, llcm]
  seed: [0, 1, 2]
rows:
  AGW: {model: agw}
  DEEN: {model: deen}
  GLE: {model: gle}
baseline: DEEN
