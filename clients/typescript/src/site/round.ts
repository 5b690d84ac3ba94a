/** One turn of a participant: what it trains from, and what it sends. */

import { CONTRIBUTED_TENSORS, type Contributed, type Contribution, type Read, type Reply } from "../api.js";
import { hasCode } from "../errors.js";
import { refuseUnknown } from "../options.js";
import { callOf, type Routes } from "../routes.js";
import type { Tensors, TensorsLike } from "../tensors.js";
import type { SiteStatus } from "./status.js";
import { Upload } from "./upload.js";

/** A round that was offered to a site. `Round` adds how it went, and the loop reads that. */
export interface Offer {
  version: number;
  round: number | undefined;
  turn: string;
  /** Until it has one, the participant counts as sitting this round out. */
  outcome?: "accepted" | "late";
  /** In elastic mode: the client's next parameters. */
  pulled?: Contributed;
}

type Metrics = Contribution["metrics"];

export class Round {
  /** What to train from, which may be trained in place. 16-bit floats come as float32. */
  readonly parameters: Tensors;
  readonly version: number;
  readonly client: string;
  /** The session's `federation.config`, as it holds for this round. */
  readonly config: unknown;
  readonly #routes: Routes;
  readonly #status: SiteStatus;
  readonly #offer: Offer;
  readonly #upload: Upload;

  constructor(routes: Routes, status: SiteStatus, base: Read, offer: Offer) {
    this.#routes = routes;
    this.#status = status;
    this.#offer = offer;
    this.#upload = new Upload(status, base.parameters, routes.server.warn);
    this.parameters = this.#upload.start;
    this.version = base.version;
    this.client = status.site.client;
    this.config = structuredClone(status.config);
  }

  /** Contributes the trained parameters. False means that they came too late, and the loop moves on. */
  async submit(trained: TensorsLike, options: { weight?: number; metrics?: Metrics } = {}): Promise<boolean> {
    const { weight, metrics, ...rest } = options;
    refuseUnknown(rest, "weight and metrics");
    const from = { client: this.client, base_version: this.version, session_id: this.#status.id };
    const call = callOf({ ...from, weight, metrics, ...this.#upload.of(trained) }, CONTRIBUTED_TENSORS);
    let reply: Contributed;
    try {
      reply = await this.#routes.tensors("POST", "/updates", call);
    } catch (error) {
      if (!(await this.#isLate(error))) {
        throw error;
      }
      this.#offer.outcome = "late";
      this.#offer.pulled = undefined; // After a rewind, an elastic client starts from the session again.
      return false;
    }
    this.#offer.outcome = "accepted";
    this.#offer.pulled = this.#status.mode === "elastic" ? reply : undefined;
    return true;
  }

  /** Reports this site's scores for `parameters`. False means that the session does not keep them. */
  async report(metrics: Metrics, options: { weight?: number } = {}): Promise<boolean> {
    const { weight, ...rest } = options;
    refuseUnknown(rest, "weight");
    if (this.#status.privacy) {
      return false;
    }
    const call = callOf({
      client: this.client,
      version: this.version,
      session_id: this.#status.id,
      weight,
      metrics,
    });
    try {
      const reply = await this.#routes.json<Reply<"report_evaluation">>("POST", "/evaluations", call);
      return !reply.ignored;
    } catch (error) {
      if (!hasCode(error, "stale")) {
        throw error;
      }
      return false;
    }
  }

  async #isLate(error: unknown): Promise<boolean> {
    if (hasCode(error, "invalid", "not_finite", "conflict")) {
      // It may have been made for settings that the session no longer has.
      return (await this.#routes.status()).revision !== this.#status.revision;
    }
    return hasCode(error, "stale", "rewound", "not_in_cohort", "already_contributed", "budget_spent");
  }
}
