// A pipeline's schedule: a row for each position on its axis, and a rectangle for each task.

const TASK_COLOURS = new Map([
  ["forward", "#3b82d6"], ["backward", "#e08a2e"], ["weights", "#3fa66b"],
  ["before", "#8f99a6"], ["after", "#8f99a6"],
]);
const SCHEDULE_COLUMNS = [
  ["position", ""], ["stages", ""], ["most in flight", "figure"], ["weights", "figure"],
  ["state", "figure"], ["arena", "figure"], ["peak", "figure"],
];

class ScheduleView {
  constructor(model) {
    const pipeline = (this.pipeline = model.data.pipeline);
    const kinds = unique(pipeline.positions.flatMap((each) => each.tasks.map((task) => task.kind)));
    const count = counted(pipeline.micro_batches, "micro-batch", "micro-batches");
    const toolbar = html(
      "div",
      { class: "toolbar" },
      html("span", {}, `${pipeline.schedule}, ${count}, ${percent(pipeline.idle_share)} idle.`),
      html("div", { class: "legend" }, kinds.map((k) => html("span", {}, swatch(TASK_COLOURS.get(k)), k))),
    );
    const rows = pipeline.positions.map((each, position) => {
      const stages = unique(each.tasks.filter((task) => "stage" in task).map((task) => task.stage));
      const bytes = [each.weight_bytes, each.state_bytes, each.arena_bytes, each.peak_bytes];
      return tableRow(SCHEDULE_COLUMNS, [
        this.nameOf(position),
        stages.map((stage) => this.describeStage(stage)).join("; "),
        String(each.most_in_flight),
        ...bytes.map((size) => scaled(size, "B")),
      ], {});
    });
    this.frame = html("div", { class: "chart" });
    const scroller = html("div", { class: "scroller" }, table(SCHEDULE_COLUMNS, rows));
    this.element = html("div", {}, toolbar, this.frame, scroller);
  }

  nameOf(position) {
    return `${this.pipeline.axis}=${position}`;
  }

  describeStage(stage) {
    return `${stage}, from ${stage ? this.pipeline.stage_starts[stage - 1] : "the inputs"}`;
  }

  update() {
    const { positions } = this.pipeline;
    const nanoseconds = largest(positions, (each) => each.tasks.at(-1).end) * 1e9;
    const across = linearAxis(nanoseconds, (time) => duration(time / 1e9));
    const down = {
      at: (position) => 1 - (position + 0.5) / positions.length,
      ticks: positions.map((_, position) => position),
      label: (position) => this.nameOf(position),
    };
    drawChart(this.frame, across, down, "the time that the cost model predicts", (x, y) =>
      positions.map((each, position) => each.tasks.flatMap((task) => this.drawTask(task, position, x, y))));
  }

  drawTask(task, position, x, y) {
    const [left, right] = [x(task.start * 1e9), x(task.end * 1e9)];
    const height = Math.min(0.8 * (y(1) - y(0)), 48);
    const isRepeated = "stage" in task;
    const box = svg("rect", {
      class: "mark",
      x: left,
      y: y(position) - height / 2,
      width: right - left,
      height,
      // A rank's later chunks are paler.
      style: {
        "--colour": TASK_COLOURS.get(task.kind),
        opacity: 1 / (1 + 0.5 * Math.floor((task.stage ?? 0) / this.pipeline.positions.length)),
      },
      tip: () => [
        isRepeated ? `${task.kind}, micro-batch ${task.micro_batch}` : `${task.kind} the micro-batches`,
        isRepeated && `stage ${this.describeStage(task.stage)}`,
        duration(task.end - task.start),
      ],
    });
    const label = { x: (left + right) / 2, y: y(position) + 4, "text-anchor": "middle" };
    return [box, isRepeated && right - left > 14 && svg("text", label, String(task.micro_batch))];
  }
}
