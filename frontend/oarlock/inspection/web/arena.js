// The arena over time: a rectangle for each result, from its launch to its last reader.

const DTYPE_PRECISIONS = new Map([
  ["float64", "f64"], ["float32", "f32"], ["bfloat16", "bf16"], ["float16", "f16"],
  ["float8_e4m3fn", "fp8"], ["float8_e5m2", "fp8"], ["float4_e2m1fn", "fp4"], ["int8", "int8"],
]);

const dtypeColour = (dtype) => precisionColour(DTYPE_PRECISIONS.get(dtype));

class ArenaView {
  constructor(model) {
    this.model = model;
    const { arena, steps } = model.data;
    this.size = largest(arena, (block) => block.offset + block.bytes);
    this.live = steps.map(() => 0);
    for (const block of arena) {
      for (let step = block.first; step <= block.last; step++) this.live[step] += block.bytes;
    }
    const most = largest(this.live, (bytes) => bytes);
    const peak = steps[this.live.indexOf(most)];
    const dtypes = unique(arena.map((block) => block.dtype));
    const toolbar = html(
      "div",
      { class: "toolbar" },
      html("span", {}, `${scaled(this.size, "B")} for ${counted(arena.length, "result")}.`),
      peak && html(
        "span",
        {},
        `At most ${scaled(most, "B")} is alive, in `,
        button(peak.where, () => model.selectSteps([peak], peak.where), { class: "link" }),
      ),
      html("div", { class: "legend" }, dtypes.map((d) => html("span", {}, swatch(dtypeColour(d)), d))),
    );
    this.frame = html("div", { class: "chart" });
    this.strip = html("div", { class: "chart strip" });
    const none = html("p", { class: "notice" }, "No result of the plain call is kept in the arena.");
    this.element = html("div", {}, this.size ? [toolbar, this.frame, this.strip] : none);
  }

  update() {
    if (!this.size) return;
    const { arena, steps } = this.model.data;
    const across = linearAxis(steps.length, String);
    const up = linearAxis(this.size, (bytes) => scaled(bytes, "B"));
    drawChart(this.frame, across, up, "each result's place, over the steps of the plain call",
      (x, y) => arena.map((block) => this.drawBlock(block, x, y)));
    const sparse = { ...up, ticks: up.ticks.filter((_, number) => number % 2 === 0) };
    drawChart(this.strip, across, sparse, "the bytes that are alive", (x, y) => {
      const stairs = this.live.map((bytes, step) => `V${y(bytes)}H${x(step + 1)}`).join("");
      return svg("path", { class: "live", d: `M${x(0)} ${y(0)}${stairs}V${y(0)}` });
    });
  }

  drawBlock(block, x, y) {
    const { model } = this;
    const step = model.data.steps[block.first];
    const top = y(block.offset + block.bytes);
    return svg("rect", {
      class: model.selection.steps.has(step) ? "mark chosen" : "mark",
      x: x(block.first),
      y: top,
      width: x(block.last + 1) - x(block.first),
      height: Math.max(y(block.offset) - top, 1.5),
      style: { "--colour": dtypeColour(block.dtype) },
      on: { click: () => model.selectSteps([step], step.where, "arena") },
      tip: () => [
        `${block.dtype} [${block.shape.join(", ")}], ${scaled(block.bytes, "B")} at offset ${block.offset}`,
        `written by ${step.name}: ${step.where}`,
        `last read by ${model.data.steps[block.last].where}`,
      ],
    });
  }
}
