// Each kernel's rate against its arithmetic intensity, under the measured limits.

const KERNEL_COLUMNS = [
  ["share", "figure"], ["time", "figure"], ["launches", "figure"], ["GFLOP/s", "figure"],
  ["GB/s", "figure"], ["of limit", "figure"], ["bound", "short"], ["kernel", "short"],
  ["launched by", ""],
];
const LABELLED_KERNELS = 10;
const BOUND_COLOURS = new Map([["compute", "#3f7fdb"], ["memory", "#ea7a1a"]]);

class RooflineView {
  constructor(model) {
    this.model = model;
    this.profile = model.data.profile;
    if (!this.profile) {
      const hint = "There is no profile. Run oarlock bench --trace trace.json, " +
        "and give that file to oarlock inspect --html as --profile.";
      this.element = html("div", {}, html("p", { class: "notice" }, hint));
      return;
    }
    this.frame = html("div", { class: "chart" });
    this.list = html("div", { class: "scroller" });
    const legend = [...BOUND_COLOURS].map(([bound, colour]) =>
      html("span", {}, swatch(colour), `bound by ${bound}`));
    const toolbar = html(
      "div",
      { class: "toolbar" },
      html("span", {}, `${duration(model.seconds)} in all steps`),
      html("div", { class: "legend" }, legend),
      html("span", { class: "faint" }, "A circle is a kernel, and its area is its share of the time"),
    );
    this.element = html("div", {}, toolbar, this.frame, this.list);
  }

  update() {
    if (!this.profile) return;
    const { kernels, peaks, weight_bandwidth, cache_bandwidth } = this.profile;
    this.list.replaceChildren(table(KERNEL_COLUMNS, kernels.map((kernel) => this.row(kernel))));
    const points = kernels.filter((kernel) => kernel.flops && kernel.bytes && kernel.seconds);
    const rates = Object.values(peaks);
    if (!points.length) {
      this.frame.replaceChildren(html("p", { class: "notice" }, "No kernel does any arithmetic."));
      return;
    }
    const hasCache = cache_bandwidth > 1.25 * weight_bandwidth;
    const bandwidths = [weight_bandwidth, hasCache && cache_bandwidth].filter((b) => b && rates.length);
    const ridges = bandwidths.flatMap((bandwidth) => rates.map((rate) => rate / bandwidth));
    const intensities = [...points.map((k) => k.flops / k.bytes), ...ridges];
    const across = logarithmicAxis(intensities, (value) => `${Number(value.toPrecision(2))}`);
    const heights = [...points.map((k) => k.flops / k.seconds), ...rates];
    const up = logarithmicAxis(heights, (rate) => scaled(rate, "FLOP/s"));
    drawChart(this.frame, across, up, "operations for each byte", (x, y) => [
      this.drawRoofs(bandwidths, across, up, x, y),
      points.map((kernel) => this.drawPoint(kernel, x, y)),
      this.drawLabels(points, x, y),
    ]);
  }

  drawRoofs(bandwidths, across, up, x, y) {
    const peaks = Object.entries(this.profile.peaks).sort((a, b) => b[1] - a[1]);
    const slopes = bandwidths.map((bandwidth, number) => {
      const start = Math.max(across.least, up.least / bandwidth);
      const [from, to] = [start, peaks[0][1] / bandwidth].map((at) => [x(at), y(at * bandwidth)]);
      const angle = (Math.atan2(to[1] - from[1], to[0] - from[0]) * 180) / Math.PI;
      return [
        svg("path", { class: number ? "roof cached" : "roof", d: `M${from}L${to}` }),
        svg("text", { class: "small", x: 14, y: -5, transform: `translate(${from}) rotate(${angle})` },
          `${scaled(bandwidth, "B/s")} ${number ? "in a cache" : "for weights"}`),
      ];
    });
    const flats = peaks.map(([precision, rate], number) => {
      const start = bandwidths.length ? rate / Math.max(...bandwidths) : across.least;
      // The labels of two near peaks would hide each other.
      const label = { x: x(start) + 6 + 30 * number, y: y(rate) + (number ? 14 : -5) };
      return [
        svg("path", { class: "roof", d: `M${x(start)} ${y(rate)}H${x(across.most)}` }),
        svg("text", { class: "small", ...label }, `${scaled(rate, "FLOP/s")} in ${precision}`),
      ];
    });
    return [...slopes, ...flats].flat();
  }

  radius(kernel) {
    return 3 + 22 * Math.sqrt(kernel.seconds / this.model.seconds);
  }

  drawPoint(kernel, x, y) {
    const { name, flops, bytes, seconds, efficiency } = kernel;
    return svg("circle", {
      ...this.settings(kernel, "mark"),
      cx: x(flops / bytes),
      cy: y(flops / seconds),
      r: this.radius(kernel),
      style: { "--colour": BOUND_COLOURS.get(efficiency?.[1]) ?? NEUTRAL },
      tip: () => [
        `${name}: ${duration(seconds)} in ${counted(kernel.steps.length, "launch", "launches")}`,
        `${scaled(flops / seconds, "FLOP/s")}, ${scaled(bytes / seconds, "B/s")}`,
        efficiency && `${percent(efficiency[0])} of the limit`,
        ...kernel.layers.slice(0, 4),
      ],
    });
  }

  /** The slowest kernels' names, each on a side of its circle where it hides nothing. */
  drawLabels(points, x, y) {
    const circles = points.map((kernel) => {
      const [width, height] = Array(2).fill(2 * this.radius(kernel));
      return { x: x(kernel.flops / kernel.bytes), y: y(kernel.flops / kernel.seconds), width, height };
    });
    const taken = [...circles];
    const isFree = (box) => taken.every((other) =>
      2 * Math.abs(other.x - box.x) >= other.width + box.width ||
      2 * Math.abs(other.y - box.y) >= other.height + box.height);
    return points.slice(0, LABELLED_KERNELS).map(({ name }, number) => {
      const [circle, width, height] = [circles[number], name.length * CHARACTER_WIDTH, 13];
      const [dx, dy] = [(circle.width + width) / 2 + 1, (circle.height + height) / 2 + 1];
      const box = [[0, dy], [0, -dy], [-dx, 0], [dx, 0]]
        .map(([right, down]) => ({ x: circle.x + right, y: circle.y + down, width, height }))
        .find(isFree);
      if (box) taken.push(box);
      return box && svg("text", { x: box.x, y: box.y + 4, "text-anchor": "middle" }, name);
    });
  }

  settings({ name }, kind) {
    const { model } = this;
    return {
      class: model.selection.kernels.has(name) ? `${kind} chosen` : kind,
      on: { click: () => model.selectKernel(name, "roofline") },
    };
  }

  row(kernel) {
    const { name, seconds, efficiency } = kernel;
    const rate = (count) => (count && seconds ? (count / seconds / 1e9).toFixed(1) : "–");
    const cells = [
      percent(seconds / this.model.seconds),
      duration(seconds),
      `${kernel.steps.length}`,
      rate(kernel.flops),
      rate(kernel.bytes),
      efficiency ? percent(efficiency[0]) : "–",
      efficiency?.[1] ?? "–",
      name,
      clipped(kernel.layers.join(", "), 200),
    ];
    return tableRow(KERNEL_COLUMNS, cells, this.settings(kernel, ""));
  }
}
