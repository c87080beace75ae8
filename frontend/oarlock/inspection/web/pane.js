// One text of the stages' view. Only the lines in sight have elements.

const LINE_HEIGHT = 18;
const SPARE_LINES = 12;

function highlighter(patterns) {
  const styles = Object.keys(patterns);
  const tokens = new RegExp(styles.map((style) => `(${patterns[style]})`).join("|"), "g");
  return (text) => {
    const parts = [];
    let end = 0;
    for (const token of styles.length ? text.matchAll(tokens) : []) {
      const style = styles[token.slice(1).findIndex((group) => group !== undefined)];
      parts.push(text.slice(end, token.index), html("span", { class: style }, token[0]));
      end = token.index + token[0].length;
    }
    return [...parts, text.slice(end)];
  };
}

/** Panes are narrow. */
function halveIndentation(part, number) {
  return number ? part : part.replace(/^ +/, (spaces) => spaces.slice(Math.ceil(spaces.length / 2)));
}

class Pane {
  /** A text has `lines`, `owners`, `functions` and `highlight`, and perhaps its own `numbers`. */
  constructor(model, texts, name) {
    this.model = model;
    this.window = html("div", { class: "window" });
    this.sheet = html("div", { class: "sheet" }, this.window);
    this.scroller = html("div", { class: "scroller", on: { scroll: () => this.draw() } }, this.sheet);
    this.status = html("span", { class: "faint" });
    const show = (chosen) => {
      this.text = texts.find((text) => text.name === chosen);
      this.sheet.style.width = `${largest(this.text.lines, (line) => line.length) + 9}ch`;
      this.scroller.scrollTop = 0;
    };
    const change = (chosen) => {
      show(chosen);
      this.update(this.isNarrowed, true);
    };
    const toolbar = html(
      "div",
      { class: "toolbar" },
      chooser("Stage", texts.map((text) => text.name), name, change),
      this.status,
      button("↑", () => this.jump(-1), { "aria-label": "Previous selected lines" }),
      button("↓", () => this.jump(1), { "aria-label": "Next selected lines" }),
    );
    this.element = html("section", { class: "pane" }, toolbar, this.scroller);
    show(name);
  }

  isChosen(line) {
    const { places, kernels } = this.model.selection;
    const owner = this.text.owners[line];
    return typeof owner === "string" ? kernels.has(owner) : owner.some((place) => places.has(place));
  }

  functionAt(line) {
    return this.text.functions.findLast(([first]) => first <= line)?.[1] ?? "";
  }

  update(isNarrowed, mustScroll = this.model.selection.origin !== this) {
    const all = [...this.text.lines.keys()];
    const chosen = all.filter((line) => this.isChosen(line));
    this.isNarrowed = isNarrowed;
    this.rows = isNarrowed && this.model.selection.title ? chosen : all;
    // The rows at which a run of selected lines starts.
    this.starts = [...this.rows.keys()].filter((row) => {
      const line = this.rows[row];
      const { owners } = this.text;
      const isNewKernel = typeof owners[line] === "string" && owners[line] !== owners[line - 1];
      return this.isChosen(line) && (line === 0 || isNewKernel || !this.isChosen(line - 1));
    });
    this.count = chosen.length;
    this.sheet.style.height = `${this.rows.length * LINE_HEIGHT}px`;
    if (mustScroll) this.scrollTo(this.firstWorthSeeing());
    this.draw();
  }

  /** The heaviest kernel's code, or else the plain call, which follows the work on weights. */
  firstWorthSeeing() {
    if (this.rows.length < this.text.lines.length) return 0;
    const { lines, owners } = this.text;
    for (const kernel of this.model.selection.kernels) {
      // A declaration has one line, and in assembly the constants come before the label.
      const code = this.rows.filter((row) => owners[row] === kernel && owners[row + 1] === kernel);
      if (code.length) return code.find((row) => lines[row].startsWith(`${kernel}:`)) ?? code[0];
    }
    const isMain = (row) => this.functionAt(row) === "forward";
    const start = this.text.functions.find(([, name]) => name === "forward")?.[0];
    return this.starts.find(isMain) ?? this.starts[0] ??
      (this.model.selection.title ? undefined : start);
  }

  scrollTo(row) {
    if (row !== undefined) this.scroller.scrollTop = (row - 3) * LINE_HEIGHT;
  }

  jump(direction) {
    const here = Math.round(this.scroller.scrollTop / LINE_HEIGHT) + 3;
    const starts = direction > 0 ? this.starts : this.starts.toReversed();
    this.scrollTo(starts.find((row) => (row - here) * direction > 0) ?? starts[0]);
  }

  draw() {
    const top = Math.floor(this.scroller.scrollTop / LINE_HEIGHT);
    const first = Math.max(top - SPARE_LINES, 0);
    const last = top + Math.ceil(this.scroller.clientHeight / LINE_HEIGHT) + SPARE_LINES;
    this.window.style.top = `${first * LINE_HEIGHT}px`;
    this.window.replaceChildren(...this.rows.slice(first, last).map((line) => this.drawLine(line)));
    const inside = this.functionAt(this.rows[Math.min(top + 3, this.rows.length - 1)]);
    const selected = this.model.selection.title && `${this.count} selected`;
    this.status.textContent = [inside, selected].filter(Boolean).join(" · ");
  }

  drawLine(line) {
    const { text, model } = this;
    const number = text.numbers ? text.numbers[line] : line + 1;
    const owner = text.owners[line];
    const mark = typeof owner === "string" ? "code" : "chosen";
    const kind = number === null ? "heading" : this.isChosen(line) ? mark : "";
    const title = typeof owner === "string" ? owner : owner.length === 1 ? model.describe(owner[0]) : "";
    return html(
      "div",
      { class: `line ${kind}`, title, on: { click: () => this.choose(line) } },
      html("span", { class: "gutter" }, `${number ?? ""}`),
      number === null ? text.lines[line] : text.highlight(text.lines[line]).map(halveIndentation),
    );
  }

  choose(line) {
    const { model } = this;
    const owner = this.text.owners[line];
    // The user is marking text, to copy it.
    if (!getSelection().isCollapsed) return;
    if (typeof owner === "string") {
      if (!this.isChosen(line)) model.selectKernel(owner, this);
    } else if (this.text.numbers && owner.length) {
      // Every layer runs this line of Python, so stay in the one that is being looked at.
      const near = [...(model.selection.home?.lineage() ?? [])]
        .map((module) => owner.filter((place) => module.places.includes(place)))
        .find((places) => places.length);
      const title = `${this.functionAt(line)}:${this.text.numbers[line]}`;
      model.select(near ?? owner, title, { origin: this });
    } else if (owner.length) {
      model.selectPlaces(owner, this);
    }
  }
}
