"""The default checkpoints of the encoders `resnet18` and `resnet50` on the Hugging Face hub, by depth."""

HUB_NAMES = {18: "timm/resnet18.a1_in1k", 50: "timm/resnet50.a1_in1k"}
HUB_REVISIONS = {18: "491b427b45c94c7fb0e78b5474cc919aff584bbf", 50: "767268603ca0cb0bfe326fa87277f19c419566ef"}
