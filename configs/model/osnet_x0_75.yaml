summary: "OSNet at 0.75 of the width, 1.3 M parameters"
extends: osnet_x1_0
model: {name: osnet_x0_75}
