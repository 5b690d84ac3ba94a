/** A federated participant's loop: when it may train, and from what. */

import type { Read, Status } from "../api.js";
import { nowS } from "../clock.js";
import { GradwireError, invalid, kindOf, quoted } from "../errors.js";
import { refuseUnknown, requireNotNegative } from "../options.js";
import { ONLY_LOOKING, Routes, waitUntil } from "../routes.js";
import type { Abortable } from "../server.js";
import { type Offer, Round } from "./round.js";
import { admits, type SiteStatus, usable } from "./status.js";

export interface RoundsOptions extends Abortable {
  /** This site's name. A token gives it by itself. */
  client?: string;
  /** Ends the loop at this version. */
  until_version?: number;
  /** Gives up after so long with no round to join. Until then, by default for ever, it waits out any outage. */
  timeout_s?: number;
}

export async function* rounds(session: Routes, options: RoundsOptions): AsyncGenerator<Round, void> {
  if (kindOf(options) !== "Object") {
    throw invalid('rounds() takes options, as in rounds({ client: "site-a" })');
  }
  const { client, until_version = Infinity, timeout_s = Infinity, signal, ...rest } = options;
  refuseUnknown(rest, "client, until_version, timeout_s and signal");
  requireNotNegative("until_version", until_version);
  requireNotNegative("timeout_s", timeout_s);
  const routes = new Routes(session.server, session.name, { outageS: timeout_s, signal });
  // A session that this client must refuse sees no round start on its account.
  const first = await routes.json<Status>("GET", "", { query: { ...ONLY_LOOKING, client } });
  const participant = new Participant(routes, usable(first), until_version, timeout_s);
  while (true) {
    const round = await participant.nextRound();
    if (round === undefined) {
      return;
    }
    yield round;
  }
}

/** What a client remembers from one round to the next. */
class Participant {
  readonly #routes: Routes;
  readonly #lastVersion: number;
  readonly #timeoutS: number;
  #status: SiteStatus;
  /** Its last round, and how that went. */
  #offer: Offer | undefined;

  constructor(routes: Routes, status: SiteStatus, lastVersion: number, timeoutS: number) {
    this.#routes = routes;
    this.#status = status;
    this.#lastVersion = lastVersion;
    this.#timeoutS = timeoutS;
  }

  /** Undefined when the run is over. */
  async nextRound(): Promise<Round | undefined> {
    const base = await this.#nextBase(nowS() + this.#timeoutS);
    if (base === undefined || base.version >= this.#lastVersion) {
      return undefined;
    }
    const { version, round, turn, mode } = this.#status;
    this.#offer = {
      // An elastic client's own parameters may be older than the status, and a read may be newer.
      version: Math.max(base.version, version),
      round: round ? (base.round ?? round.number) : undefined,
      turn: base.turn ?? turn,
      pulled: mode === "elastic" ? this.#offer?.pulled : undefined,
    };
    return new Round(this.#routes, this.#status, base, this.#offer);
  }

  async #nextBase(endS: number): Promise<Read | undefined> {
    let polled = await this.#resultOfRound(endS);
    if (polled?.revision === this.#status.revision) {
      return polled; // Its round has ended and nothing else has changed, so the status would tell nothing new.
    }
    let turn: string | undefined;
    while (true) {
      const status = await this.#nextStatus(turn, endS);
      if (status.id !== this.#status.id) {
        this.#offer = undefined; // Nothing of a replaced session carries over.
      }
      this.#status = status;
      if (status.version >= this.#lastVersion) {
        return undefined;
      }
      if (status.privacy?.budget_spent) {
        this.#routes.server.warn(
          `gradwire ends the rounds of ${quoted(status.name)}: its privacy budget is spent`,
        );
        return undefined;
      }
      const base = admits(status) && !this.#sitsOut() ? await this.#baseFor(status, polled) : undefined;
      if (base) {
        return base;
      }
      if (nowS() >= endS) {
        const message = `client ${quoted(status.site.client)} had no round to join in ${this.#timeoutS} s`;
        throw new GradwireError("timeout", message);
      }
      polled = undefined;
      turn = status.turn;
    }
  }

  get #untilVersion(): number | undefined {
    return this.#lastVersion === Infinity ? undefined : this.#lastVersion;
  }

  /** With a `turn`, it first waits for another. */
  async #nextStatus(turn: string | undefined, endS: number): Promise<SiteStatus> {
    const query = { client: this.#status.site.client, until_version: this.#untilVersion, turn };
    const call = turn === undefined ? { query } : waitUntil(endS, query);
    return usable(await this.#routes.json("GET", "", call));
  }

  /** What follows the round that this client is in, if it is likely to want that next. */
  async #resultOfRound(endS: number): Promise<Read | undefined> {
    const offer = this.#offer;
    const { mode, settings } = this.#status;
    if (offer?.outcome !== "accepted" || mode !== "rounds" || settings.federation.sample) {
      return undefined;
    }
    const polled = await this.#routes.poll({ turn: offer.turn, until_version: this.#untilVersion }, endS);
    return polled && polled.version > offer.version ? polled : undefined;
  }

  /** It was offered the open round, and has not contributed to it. */
  #sitsOut(): boolean {
    const offer = this.#offer;
    const { version, round } = this.#status;
    return (
      offer !== undefined && !offer.outcome && offer.version === version && offer.round === round?.number
    );
  }

  /** What to train from, or undefined if the cohort, the config or the tensors may have changed since the status. */
  async #baseFor(status: SiteStatus, polled: Read | undefined): Promise<Read | undefined> {
    // In elastic mode a client goes on from its own parameters, but the owner may set a frozen tensor.
    const pulled = status.mode === "elastic" ? this.#offer?.pulled : undefined;
    const own = Object.entries(pulled?.parameters ?? {}).filter(([name]) => !status.tensors[name]?.frozen);
    if (pulled && own.length === Object.keys(status.tensors).length) {
      return pulled;
    }
    const isCurrent = polled?.revision === status.revision && polled.version >= status.version;
    const read = isCurrent
      ? polled
      : await this.#routes.tensors<Read>("GET", "/parameters", { query: ONLY_LOOKING });
    if (read.revision !== status.revision) {
      return undefined;
    }
    return { ...read, parameters: { ...read.parameters, ...Object.fromEntries(own) } };
  }
}
