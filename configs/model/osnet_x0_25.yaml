summary: "OSNet at 0.25 of the width, 0.2 M parameters"
extends: osnet_x0_5
model: {name: osnet_x0_25}
