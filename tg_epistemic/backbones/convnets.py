"""The two small networks of the few-shot literature."""

from itertools import pairwise

from torch import Tensor, nn


def _create_conv_norm(in_channels: int, out_channels: int, kernel_size: int = 3) -> list[nn.Module]:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    return [conv, nn.BatchNorm2d(out_channels)]


class Conv4(nn.Sequential):
    """Four blocks of a 3x3 convolution with 64 channels, batch norm, ReLU and 2x2 max-pooling, flattened."""

    def __init__(self) -> None:
        layers: list[nn.Module] = []
        for in_channels in (3, 64, 64, 64):
            # Pooling commutes with ReLU, and doing it first leaves a quarter of the values.
            layers += [*_create_conv_norm(in_channels, 64), nn.MaxPool2d(2), nn.ReLU(inplace=True)]
        super().__init__(*layers, nn.Flatten())


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_create_conv_norm(in_channels, out_channels),
            nn.LeakyReLU(0.1, inplace=True),
            *_create_conv_norm(out_channels, out_channels),
            nn.LeakyReLU(0.1, inplace=True),
            *_create_conv_norm(out_channels, out_channels),
        )
        self.shortcut = nn.Sequential(*_create_conv_norm(in_channels, out_channels, kernel_size=1))
        self.output = nn.Sequential(nn.MaxPool2d(2), nn.LeakyReLU(0.1))

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.body(x) + self.shortcut(x))


class ResNet12(nn.Sequential):
    """Meta-Baseline's ResNet-12: four residual blocks of widths 64 to 512, then average pooling."""

    def __init__(self) -> None:
        blocks = [_ResidualBlock(*widths) for widths in pairwise((3, 64, 128, 256, 512))]
        super().__init__(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="leaky_relu")
