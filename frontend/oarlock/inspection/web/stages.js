// The Python source and the stages, side by side.

const PYTHON_PATTERNS = {
  comment: "#.*",
  string: `"[^"]*"|'[^']*'`,
  op: "\\b(?:def|class|return|if|elif|else|for|in|is|not|and|or|with|lambda|raise|None)\\b",
  number: "\\b\\d[\\d.e-]*",
};

/** The recorded lines of all files, as one text. A heading has no number. */
function pythonText({ sources, places }) {
  const text = { name: "Python", lines: [], owners: [], numbers: [], functions: [] };
  const atLine = Map.groupBy(places.keys(), (n) => `${places[n].line} ${places[n].file}`);
  const add = (line, number, owners = []) => {
    text.lines.push(line);
    text.numbers.push(number);
    text.owners.push(owners);
  };
  for (const [file, lines] of sources) {
    const name = file.split("/").at(-1);
    text.functions.push([text.lines.length, name]);
    let previous = null;
    for (const number of Object.keys(lines).map(Number)) {
      if (number - 1 !== previous) add(previous === null ? file : name, null);
      add(lines[number], number, atLine.get(`${number} ${file}`));
      previous = number;
    }
  }
  if (!sources.length) add("No Python source was recorded.", null);
  return { ...text, highlight: highlighter(PYTHON_PATTERNS) };
}

class StagesView {
  constructor(model) {
    const { stages, patterns } = model.data;
    const highlighted = (stage) => ({ ...stage, highlight: highlighter(patterns[stage.language]) });
    const texts = [pythonText(model.data), ...stages.map(highlighted)];
    const named = (name) => stages.find((stage) => stage.name === name) ?? stages[0];
    const listing = stages.find((stage) => stage.language !== "mlir") ?? stages.at(-1);
    const names = ["Python", named("graph").name, listing.name, named("kernels").name];
    this.panes = names.map((name) => new Pane(model, texts, name));
    this.count = 3;
    this.narrowing = html("input", { type: "checkbox", on: { change: () => this.update(true) } });
    const recount = (count) => {
      this.count = Number(count);
      this.update(true);
    };
    const toolbar = html(
      "div",
      { class: "toolbar" },
      html("label", {}, "Panes", chooser("Panes", ["1", "2", "3", "4"], "3", recount)),
      html("label", {}, this.narrowing, "Only the selected lines"),
      html("span", { class: "faint" }, "Click a line to find it in the other panes"),
    );
    const panes = html("div", { class: "panes" }, this.panes.map((pane) => pane.element));
    this.element = html("div", {}, toolbar, panes);
  }

  update(mustScroll) {
    this.panes.forEach((pane, number) => (pane.element.hidden = number >= this.count));
    for (const pane of this.panes.slice(0, this.count)) {
      pane.update(this.narrowing.checked, mustScroll || undefined);
    }
  }
}
