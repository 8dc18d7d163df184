"""Models from their own packages, with random weights. Each comes with inputs of two sizes."""

from dataclasses import dataclass

import torch
from torch import nn

PICTURE = {"images": {1: "height", 2: "width"}}
GRAPH = {"x": {0: "nodes"}, "edge_index": {1: "edges"}}


@dataclass
class Sample:
    model: nn.Module
    example: tuple
    other: tuple
    axes: dict | str


def detector(name, **options):
    from torchvision.models import detection

    model = getattr(detection, name)(weights=None, weights_backbone=None, num_classes=3, **options)
    # Untrained batch norms let activations vanish or explode, and then all scores are equal.
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = None
    # An untrained ResNet-50 amplifies rounding until PyTorch's own masks are 3e-3 from those in
    # float64. Training leaves the residual branches small.
    for name, weight in model.named_parameters():
        if name.endswith("bn3.weight"):
            nn.init.constant_(weight, 0.2)
    with torch.no_grad():
        model.backbone(model.transform(list(torch.rand(4, 3, 64, 64)), None)[0].tensors)
    return Sample(model, ([torch.rand(3, 64, 80)],), ([torch.rand(3, 90, 70)],), PICTURE)


SMALL = {"min_size": 64, "max_size": 96, "box_detections_per_img": 10}
SMALL |= {"rpn_post_nms_top_n_test": 20, "rpn_score_thresh": 0.0}


def faster_rcnn():
    return detector("fasterrcnn_mobilenet_v3_large_fpn", **SMALL)


def mask_rcnn():
    return detector("maskrcnn_resnet50_fpn", **SMALL)


def ssdlite():
    return detector("ssdlite320_mobilenet_v3_large", detections_per_img=10, topk_candidates=20)


def graph(nodes, edges):
    return torch.randn(nodes, 6), torch.randint(nodes, (2, edges))


def gat():
    from torch_geometric.nn import GAT

    return Sample(GAT(6, 8, 2, out_channels=3, heads=2), graph(12, 30), graph(40, 170), GRAPH)


def gat_on_data():
    from torch_geometric.data import Data
    from torch_geometric.nn import GATConv

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = GATConv(6, 4, heads=2), GATConv(8, 3)

        def forward(self, data):
            hidden = self.first(data.x, data.edge_index).relu()
            return self.second(hidden, data.edge_index).log_softmax(1)

    axes = {f"data.{name}": dims for name, dims in GRAPH.items()}
    return Sample(Net(), (Data(*graph(12, 30)),), (Data(*graph(40, 170)),), axes)


def mixtral():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    model = MixtralForCausalLM(MixtralConfig(vocab_size=500, use_cache=False, **sizes))
    example, other = torch.randint(500, (2, 6)), torch.randint(500, (3, 41))
    return Sample(model, (example,), (other,), {"input_ids": {0: "batch", 1: "length"}})


def fastai_learner():
    from fastai.vision.all import DataLoaders, TensorImage, resnet18, vision_learner

    pairs = [(TensorImage(torch.rand(3, 32, 32)), torch.tensor(n % 2)) for n in range(4)]
    loaders = DataLoaders.from_dsets(pairs, pairs, bs=2, num_workers=0)
    loss = nn.CrossEntropyLoss()
    learner = vision_learner(
        loaders, resnet18, pretrained=False, normalize=False, n_out=2, loss_func=loss
    )
    axes = {"input": {0: "batch", 2: "height", 3: "width"}}
    return Sample(learner.model, (loaders.one_batch()[0],), (torch.rand(3, 3, 70, 50),), axes)
