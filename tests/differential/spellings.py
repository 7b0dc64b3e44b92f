"""What random critics are made of. To test another op or spelling, add a line here.

A spelling is Python that takes `x`, which is N x C x H x W, and whose last expression is the next
`x`. Each `{name}` is drawn by the method of that name in `drawing.Script`. A spelling that does
not fit the shape at hand is passed over, but all must fit 4 x 8 x 8.
"""

# Piecewise linear, with the samples apart: R1 must take the closed form.
LINEAR = {
    "conv": [
        "{conv}(x)",
        "F.conv2d(x, {weight}, {bias}, 1, 1)",
        "F.conv2d(weight={weight}, padding='same', bias={bias}, input=x)",
        "torch.conv2d(x, {weight} * 0.7, None, [1], [2], [2]) + {bias}[:, None, None]",
        "F.conv2d(x, {gain} * {weight}, {bias} / -3, 1, 1).relu() * 1.4",
        "F.conv2d(x, ({weight} * 0.7).contiguous(), None, 1, 1) + ({bias} * {gain}).view(-1, 1, 1)",
        "w = {weight} * 0.7; F.conv2d(x, w, None, 1, 1) * w.square().sum()",
        "w = {weight} * 0.7; w += 0.1; F.conv2d(x, w, None, 1, 1)",
        "F.conv2d(x, {weight}[..., :2], {bias}, padding='same')",
        "F.conv2d(x.reshape(-1, 1, {h}, {w}), {weight}[:1, :1], {bias}[:1], 1, 1).view_as(x)",
    ],
    "residual blocks": [
        "y = {conv}(x); y = y + {conv}(F.leaky_relu(y, {slope})); y + {conv}(y.relu())",
        "y = {conv}(x); y = (y + {conv}({conv}(y).relu_())).relu(); y.add(2 * {conv}(y)) * 0.7",
        "y = {conv}(x); z = {conv}(y.relu()) + y; z + {conv}(z) + y",
        "y = {conv}(x); z = {conv}(y).relu(); ({conv}(z) + y).relu() - z",
        "y = (x * 2).relu_(); z = {conv}(y); z += y; {conv}(F.leaky_relu_(z, {slope}))",
        "y = {conv}(x); z = {conv}(y); torch.add(y, z, alpha=2) + {conv}((y - 0.1).relu_())",
    ],
    "shortcuts": [
        "y = {conv}(x); ({conv}({conv}(y).relu()).relu() + {conv}(y)) / 1.4",
        "s = {conv}(x); y = F.leaky_relu({conv}(x), {slope}); {conv}(s.add_(y).relu_() * 0.7)",
        "y = {conv}(x).relu(); z = {conv}(y) + {conv}(y); {conv}(z * 2) + y",
        "z = {conv}(x); y = {conv}(z.relu()) + z; (y + {conv}(x)) * 0.7 + {column}",
        "y = {conv}(x).relu(); (y + {conv}(x)) * 2 + y",
        "y = {conv}(x); z = (({conv}(y) + {conv}(y)) + {conv}(y)) / 3; z + {conv}(y)",
    ],
    "blurs between layers": [
        "{conv}(F.conv2d({conv}(x).relu(), {taps}, None, 1, 2, groups={c}))",
        "k = {taps}; y = {conv}(x); z = {conv}(F.conv2d({conv}(y).relu(), k, None, 2, 2, 1, {c})); "
        "(z.relu() + {conv}(F.conv2d(y, k, None, 2, 2, 1, {c}))) / 1.4",
        "s = {conv}(F.conv2d(F.pad(x, (2, 1, 1, 1)), {taps}, groups={c})); s.add_({conv}(x))",
        "y = F.leaky_relu({conv}(x)); z = {conv}(F.conv2d(F.pad(y, (2, 1, 1, 1)), {taps}, "
        "groups={c})); y *= 2; y + z",
        "{conv}(F.conv_transpose2d({conv}(x), {taps}[0].repeat({c}, 1, 1, 1), None, 2, 1, 0, {c}))",
    ],
    "our layers": [
        "{our_conv}(x)",
        "df.functional.wn_conv2d(x, {weight}, {column}[..., None], {bias}, padding=1)",
        "df.functional.wn_conv2d(x, {weight}, {column}[..., None], negative_slope={slope})",
    ],
    "other convs": [
        "{conv1d}(x.flatten(2)).unflatten(2, ({h}, {w}))",
        "F.conv3d(x.unsqueeze(2), {weight}[:, :, None], {bias}, padding=(0, 1, 1)).squeeze(2)",
        "F.conv3d(x[:, None], {weight}[:1, None, :3], {bias}[:1], 1, 1).relu()[:, 0]",
        "y = F.conv3d(x[:, None], {weight}[:1, None, :3], None, 1, 1); "
        "(y + F.conv3d(y.relu(), {weight}[:1, None, :3], {bias}[:1], 1, 2, 2))[:, 0]",
        "F.conv3d(x.unsqueeze(4), {weight}[..., :1, None], {bias}, 1, (1, 0, 0)).relu()[..., 0]",
        "F.conv_transpose1d(x.flatten(2), {weight}[..., 0], {bias}, 1, 1).reshape_as(x)",
        "F.conv_transpose2d(x, {weight}, bias={bias}, padding=1)",
        "F.conv_transpose3d(x[:, :, None], {weight}[:, :, None], {bias})[:, :, 0]",
    ],
    "matrix": [
        "x @ {matrix}",
        "torch.matmul(other={matrix}, input=x)",
        "F.linear(x, {matrix}, bias={matrix}[0])",
        "F.linear(x.reshape(-1, {w}), weight={matrix}, bias={scalar}).view(x.shape)",
        "F.linear(x.permute(0, 2, 3, 1), {weight}[..., 0, 0], {bias}).permute(0, 3, 1, 2)",
    ],
    "relu": [
        "F.relu(x)",
        "torch.relu(input=x)",
        "{conv}(x).relu_()",
        "y = {conv}(x); F.relu(y, True); y",
        "y = {conv}(x); z = y * 2; torch.relu_(y); y + z",
    ],
    "leaky_relu": [
        "F.leaky_relu(x, {slope})",
        "F.leaky_relu(negative_slope={slope}, input=x)",
        "F.leaky_relu_({conv}(x), 0.2)",
        "F.leaky_relu({conv}(x), inplace=True)",
        "F.leaky_relu(x, -0.5)",
    ],
    "other kinks": ["x.abs()", "torch.absolute(x)", "F.prelu(x, {bias})", "x.prelu(weight={bias})"],
    "clamp": [
        "F.relu6(8 * x)",
        "F.hardtanh(x, -0.2, max_val=0.3)",
        "x.clamp(min=-0.1)",
        "torch.clamp_min(x, -0.2)",
        "x.clamp_max(max=0.1)",
    ],
    "matrices": [
        "torch.mm(x.reshape(-1, {w}), mat2={matrix}).view(x.shape)",
        "torch.addmm({matrix}[0], x.reshape(-1, {w}), {matrix}).view(x.shape)",
        "torch.bmm(x.flatten(1, 2), {matrix}.expand(x.size(0), -1, -1)).view(x.shape)",
    ],
    "lookup": [
        "x.index_select(3, torch.arange({w}) // 2)",
        "torch.gather(x, dim=3, index=(torch.arange({w}) // 2).expand(x.shape))",
    ],
    "sum": [
        "x + {conv}(x)",
        "y = {conv}(x); y += x; y",
        "torch.add(x, other={conv}(x), alpha=-2)",
        "torch.add({column}, x, alpha=3)",
        "x.add({column}, alpha=0.5)",
        "torch.add(x2=x, x1={column})",
        "torch.ones_like(x).add_(x)",
    ],
    "difference": [
        "0.5 - x",
        "x - {scalar}",
        "torch.subtract(x, 0.25, alpha=2)",
        "{conv}(x).sub_({column})",
        "-x + x.mean((2, 3), keepdim=True)",
        "x + 0.1 * torch.randn_like(x)",
    ],
    "product": [
        "x * {gain}",
        "{gain} * {conv}(x).relu()",
        "torch.multiply(other=x, input={column})",
        "{conv}(x).mul_({gain}) + {column}",
        "x / 1.5",
        "x.div({column}.abs() + 1, rounding_mode=None)",
        "torch.true_divide(x, other=-2)",
    ],
    "extreme": [
        "torch.maximum(x, {conv}(x))",
        "x.minimum(other=x.neg())",
        "x + x.amax((2, 3), True)",
        "x - torch.amax(x, axis=-3, keepdims=True)",
    ],
    "infinite mask": [
        "(x + {mask}).relu()",
        "F.max_pool2d(x + {mask}, 3, 1, 1)",
        "x + (x + {mask}).amax(3, keepdim=True)",
        "torch.maximum(x, {mask} + {conv}(x))",
        "torch.minimum(x - {mask}, {conv}(x))",
        "F.relu({conv}(x) + {channel_mask})",
        "x + ({conv}(x) + {channel_mask}).amax(1, keepdim=True)",
    ],
    "join": [
        "torch.cat(x.chunk(2, 1)[::-1], 1)",
        "torch.concatenate(torch.split(x, 3, dim=-1)[::-1], axis=3)",
        "torch.cat(dim=-3, tensors=[x[:, 1:], torch.ones_like(x[:, :1])])",
        "a, b = x.split([1, {h} - 1], 2); torch.concat((b, a), 2)",
    ],
    "axes": [
        "x.transpose(2, 3)",
        "torch.swapdims(x, dim0=-1, dim1=-2)",
        "x.permute(dims=(0, 1, 3, 2))",
        "torch.permute(x, [-4, 1, 3, 2]).contiguous()",
        "x + x.sum(axis=1)[:, None] / {c}",
        "x[..., 1:, :]",
        "x[:, :, :, ::2]",
    ],
    "copy": [
        "x.clone()",
        "x.contiguous(memory_format=torch.channels_last)",
        "x.to(x.dtype)",
        "x.double().type_as(x)",
        "x.contiguous().view(x.size(0), -1).view(-1, {c}, {w}, {h})",
    ],
    "dropout": [
        "F.dropout(x, 0.3)",
        "F.dropout({conv}(x), 0.3, True, True)",
        "torch.dropout(x, p=0.2, train=False)",
        "F.dropout1d(x.flatten(2), 0.1).view(x.shape)",
        "F.dropout2d(x, 0.1)",
        "F.dropout3d(x[:, :, None], 0.1)[:, :, 0]",
    ],
    "padding": [
        "F.pad(x, (1, 0, 0, 1))",
        "F.pad(x, pad=[1, 1, 1, 1], mode='reflect')",
        "F.pad(x, (1, 1, 0, 0), 'circular')",
        "F.pad(x, (-1, -1, 0, -1), value=0.0)",
    ],
    "resampling": [
        "F.pixel_unshuffle(F.pixel_shuffle(x, 2).abs(), downscale_factor=2)",
        "F.interpolate(x, scale_factor=1.5)",
        "F.interpolate(x, (7, 9), mode='bilinear')",
    ],
    "blur": [
        "F.conv2d(x, {taps}, None, 1, 2, groups={c})",
        "F.conv2d(F.pad(x, (2, 1, 0, 3)), {taps}[0].repeat({c}, 1, 1, 1), groups={c})[..., 1::2]",
        "F.conv_transpose2d(x, {taps}, None, (1, 2), 1, (0, 1), {c})[:, :, 1:-1]",
        "F.conv2d(x.reshape(-1, 1, {h}, {w}), {taps}[:1], padding='same').view(x.shape)",
        "F.avg_pool2d(F.interpolate(x, scale_factor=2, mode='bilinear')[..., 1:], 2)",
        "F.interpolate(x, (2 * {h}, 2 * {w}))",
    ],
    "average": [
        "F.avg_pool1d(x.flatten(2), 3, 1, 1).view(x.shape)",
        "F.avg_pool2d(x, 3, stride=1, padding=1, count_include_pad=False)",
        "F.avg_pool3d(x.contiguous(), 3, 1, 1)",
        "x + F.adaptive_avg_pool1d(x.flatten(2), 1)[..., None]",
        "x + F.adaptive_avg_pool3d(x.contiguous(), 1)",
        "F.adaptive_avg_pool2d(x, 6)",
        "F.avg_pool2d(x, 2)",
    ],
    "max pooling": [
        "F.max_pool1d(x.flatten(2), 3, 1, 1).view(x.shape)",
        "torch.max_pool2d(x, [3, 3], [1, 1], [1, 1])",
        "F.max_pool3d(x.contiguous(), 3, 1, 1)",
        "x + F.adaptive_max_pool1d(x.flatten(2), 1)[..., None]",
        "x + F.adaptive_max_pool3d(x.contiguous(), 1)",
        "F.adaptive_max_pool2d(x, output_size=6)",
        "F.max_pool2d(x, kernel_size=2, ceil_mode=True)",
    ],
}

# Any path may serve these. Most look like one of the above, and are not.
OTHERS = [
    "x.tanh()",
    "F.silu({conv}(x), inplace=True)",
    "F.gelu(x) + F.elu(x, 2.0) + x.sigmoid()",
    "{conv}(x) * x",
    "({conv}(x) * torch.inf).tanh()",
    "torch.div({column}, other=x.abs() + 1)",
    "x + torch.div(x, 0.37, rounding_mode='floor')",
    "x.add(2, {conv}(x))",
    "torch.maximum(x, {column})",
    "F.pad(x, (1, 1), value=1.0)",
    "F.max_pool2d(F.pad(x, (1, 1, 1, 1), value=-torch.inf), 3, 1)",
    "F.max_pool2d(x, 3, 1, 1, return_indices=True)[0]",
    "x.masked_fill({mask} < 0, -torch.inf).relu()",
    "torch.where(x > 0, x, 0.2 * x)",
    "{conv}(x * x.mean((2, 3), True))",
    "y = {conv}(x) * x.mean((2, 3), True) + x[:, :1] + {column}; 1.4 * F.leaky_relu(y, {slope})",
    "w = {weight}[None] * (x.mean((2, 3)) + 2)[:, None, :, None, None]; "
    "w = w * (w.square().sum((2, 3, 4), True) + 0.1).rsqrt(); "
    "F.conv2d(x.reshape(1, -1, {h}, {w}), w.flatten(0, 1), None, 1, 1, 1, len(x)).view(x.shape)",
    "s = x.mean((2, 3)) + 2; k = {weight}; e = F.linear(s**2, k.square().sum((2, 3))) + 0.1; "
    "F.conv2d(x * s[..., None, None], k, None, 1, 1) * e.rsqrt()[..., None, None]",
    "F.elu({conv}(x), 0.5, {flag})",
    # Their gradients are infinite where ReLU is off.
    "{conv}(x).relu().sqrt()",
    "y = F.relu({conv}(x)); y / (y.square().sum(1, keepdim=True).sqrt() + 0.1)",
    # Across the batch.
    "x.flip(0)",
    "x + x[:1]",
    "x - x.mean(axis=-4, keepdims=True) / 2",
    "x - x.sum(dim=None) / x.numel()",
    "x + x.amax(dim=())",
    "torch.cat(tensors=x.chunk(2)[::-1])",
    "x + x.transpose(dim1=0, dim0=1).mean(1)[None]",
    "x + torch.matmul(x.mean((1, 2)), other={matrix}.expand(x.size(0), -1, -1)).mean((1, 2))"
    "[:, None, None, None]",
    "torch.matmul({matrix}, x.transpose(2, 3))",
    "x + (x.var(0, unbiased=False) + 0.1).sqrt().mean()",
    "F.batch_norm(x, None, None, {bias}, {bias}, True, eps=0.1)",
    "F.instance_norm(x, eps=0.1)",
    "F.relu(F.group_norm({conv}(x), 1, {bias}, eps=0.1), inplace=True)",
    "y = torch.group_norm({conv}(x), {c}, None, None, 0.1); y.relu() + y",
    "y = F.leaky_relu(F.instance_norm({conv}(x), bias={bias}, weight={bias}, eps=0.1)); y *= 2; y",
    "y = torch.batch_norm({conv}(x), {bias}, {bias}, None, None, True, 0, 0.1, False); "
    "y[:, 0].mul_(2); y",
    "y = F.conv3d(x[:, None], {weight}[:1, None, :3], None, 1, 1); "
    "F.batch_norm(y, None, None, {bias}[:1], None, True, eps=0.1).relu()[:, 0]",
    # The input in another argument's place.
    "F.conv2d(x, weight={weight} * x.mean(), padding=1)",
    "F.conv2d(x, {weight}, bias=x.mean((0, 2, 3)), padding=1)",
    "F.prelu(x, weight=x.mean((0, 2, 3)))",
    # Autograd sees only a part.
    "{conv}(x) + x.detach()",
    "{conv}(x) + x.data",
    # Writes that show elsewhere.
    "y = {conv}(x); y[:, :1].mul_(2); y",
    "y = {conv}(x); z = y[:, :1]; y += 1; y + z",
    "y = torch.zeros_like(x); y[:, :1] = {conv}(x)[:, :1]; y + x",
    "y = {conv}(x); y.transpose_(2, 3); y",
    "y = {conv}(x); y.unsqueeze_(1); y.relu()[:, 0]",
    "y = {conv}(x); z = {conv}(y.relu()); y *= 2; y + z",
    # Memory order shows.
    "{conv}(x.contiguous()).view(-1, {c} * {h}, {w}).view(x.shape)",
    "y = {conv}(x); y.as_strided(y.shape, ({c} * {h} * {w}, {h} * {w}, {w}, 1))",
    "{conv}(x).mT",
]

# A Sequential's members. One made only of `CHAIN` runs without a capture.
CHAIN = [
    "{new_conv}",
    "{new_conv}, nn.ReLU({flag})",
    "{new_conv}, nn.LeakyReLU({slope}, {flag})",
    "nn.Sequential({new_conv}, nn.Identity()), nn.LeakyReLU(0.2)",
]
MODULES = [
    "nn.MaxPool2d(2)",
    "nn.MaxPool2d(3, 1, 1)",
    "nn.AvgPool2d(2)",
    "nn.ReLU()",
    "nn.PReLU({c})",
    "nn.Tanh()",
    "nn.ELU(0.5)",
    "nn.Dropout(0.2)",
    "nn.ReflectionPad2d(1)",
    "nn.BatchNorm2d({c}, 0.1)",
    "nn.BatchNorm2d({c}, 0.1, None, {flag}), nn.ReLU({flag})",
    "nn.InstanceNorm2d({c}, 0.1, 0.3, {flag}, {flag}), nn.LeakyReLU({slope}, {flag})",
    "nn.GroupNorm(1, {c}, 0.1, {flag}), nn.LeakyReLU({slope})",
    "nn.ConvTranspose2d({c}, 8, 4, 2, 1, bias=False), nn.BatchNorm2d(8, 0.1), nn.ReLU({flag})",
    "nn.ConvTranspose2d({c}, 3, 3, bias=False), nn.BatchNorm2d(3, 0.1), nn.LeakyReLU({slope})",
]

# The last step, which gives one score a sample,
SCORES = [
    "{head}(x.flatten(1))",
    "{head}(x.reshape(x.shape[0], -1)).squeeze(1)",
    "(x.mean((2, 3)) * {bias}).sum(1)",
    "F.linear(x.amax((2, 3)), {bias}[None], {scalar})",
]
# or one that is 0 where its ReLUs are off,
RECTIFIED_SCORES = [
    "{head}(x.flatten(1)).relu().flatten()",
    "-2 * F.relu(({conv}(x)[..., 0, 0] * {bias}).sum(1))",
    "y = {conv}(x).relu(); y[:, 0, 0, 0] / 3 - y[:, -1, :1, 0].neg().sum(1)",
    "F.dropout(F.leaky_relu({conv}(x).relu()), 0.0).flatten(1)[:, -1]",
]
# or a map of them.
MAPS = ["{conv}(x)", "{conv}(x).relu()"]

MODULE_ENDS = [
    "nn.Flatten(), {new_head}",
    "nn.Flatten(), {new_head}, nn.ReLU()",
    "nn.Flatten(), nn.Linear({features}, 5), nn.ReLU(), nn.Linear(5, 1)",
    "nn.Conv2d({c}, 1, ({h}, {w}), bias={flag})",
    "{new_conv}, nn.ReLU()",
]
