"""Switches for everything about the real service that is unknown or only inferred."""

import os
from dataclasses import dataclass, replace
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Quirks:
    """How the emulator behaves where Cargo's behaviour is not known.

    A correct client works under both `Quirks()` and `Quirks.opposite()`. The switches of the second
    group are off in both: each makes an inference false or injects a defect, which a client must notice.
    """

    newest_first: bool = True
    page_cap: int = 100
    name_matches_substring: bool = False
    queues_messages: bool = True
    draft_survives_deploy: bool = True
    deploy_resets_omitted: bool = False
    null_usage: bool = False
    usage_includes_tools: bool = True
    empty_error_bodies: bool = False
    refusals_are_400: bool = False
    retry_after: bool = False
    unknown_fields: bool = False
    unknown_status: bool = False
    unknown_parts: bool = False
    text_before_tools: bool = False
    no_credits_as_message_error: bool = False
    archived_releases_answer: bool = True
    accepts_schema_refs: bool = True
    evaluates_record_prompts: bool = True
    exports_shuffled: bool = False
    export_lag: float = 0.0
    export_drops_extra_columns: bool = False
    record_id_is_index: bool = True
    batch_size_limit: int | None = None
    harness_generation: Literal["repository", "state"] = "repository"
    heartbeat_counts: Literal["all", "assistant"] = "all"
    heartbeat_prompt_is_listed: bool = True
    heartbeat_survives_redeploy: bool = True
    batch_total_includes_fee: bool = True
    created_after_inclusive: bool = False
    statuses_match_any_message: bool = False
    lists_deleted_chats: bool = False
    date_header: bool = True
    strict_schemas: bool = False
    batch_kind: Literal["records", "form"] = "records"
    outputs_export_refuses_batches: bool = False
    message_lists_add: bool = False
    exact_tokens: bool = False
    own_keys_hide_usage: bool = False

    chat_creation_credits: float = 0.0
    structured_output_not_in_text: bool = False
    ignores_record_prompt: bool = False
    ignores_record_output: bool = False
    csv_answer_column: str = "cargo_answer"
    export_rows_short: int = 0
    heartbeat_survives_delete: bool = False
    options_do_not_bind: bool = False
    replies_from_other_release: bool = False
    indexes_every_type: bool = False
    rejected_files_get_an_id: bool = False
    cancel_delay: float = 0.0
    ignores_workspace_header: bool = False
    token_not_admin: bool = False
    token_read_only: bool = False
    chats_need_an_agent: bool = False
    chat_name_limit: int | None = None
    renames_answered_chats: bool = False
    chat_listing_lag: float = 0.0
    message_listing_lag: float = 0.0
    batch_listing_lag: float = 0.0
    created_after_rounds_up: bool = False
    list_omits_last_message: bool = False
    deleted_chats_take_messages: bool = False
    replies_predate_questions: bool = False
    costs_hidden: bool = False
    runs_hide_costs: bool = False
    record_prompt_only_echoed: bool = False
    csv_drops_extra_columns: bool = False
    file_id_only_once_indexed: bool = False
    date_header_skew: float = 0.0
    ignores_offset: bool = False
    missing_is_bare_400: bool = False
    refuses_harness_keys: bool = False

    @classmethod
    def opposite(cls, **changes: Any) -> Quirks:
        """The other answer to every unknown, with `changes` on top."""
        opposite = cls(
            newest_first=False,
            page_cap=25,
            name_matches_substring=True,
            queues_messages=False,
            draft_survives_deploy=False,
            deploy_resets_omitted=True,
            null_usage=True,
            usage_includes_tools=False,
            empty_error_bodies=True,
            refusals_are_400=True,
            retry_after=True,
            unknown_fields=True,
            unknown_status=True,
            unknown_parts=True,
            text_before_tools=True,
            no_credits_as_message_error=True,
            archived_releases_answer=False,
            accepts_schema_refs=False,
            evaluates_record_prompts=False,
            exports_shuffled=True,
            export_lag=0.2,
            export_drops_extra_columns=True,
            record_id_is_index=False,
            batch_size_limit=1000,
            harness_generation="state",
            heartbeat_counts="assistant",
            heartbeat_prompt_is_listed=False,
            heartbeat_survives_redeploy=False,
            batch_total_includes_fee=False,
            created_after_inclusive=True,
            statuses_match_any_message=True,
            lists_deleted_chats=True,
            date_header=False,
            strict_schemas=True,
            batch_kind="form",
            outputs_export_refuses_batches=True,
            message_lists_add=True,
            exact_tokens=True,
            own_keys_hide_usage=True,
        )
        return replace(opposite, **changes)

    @classmethod
    def from_env(cls, **changes: Any) -> Quirks:
        """The setting that `CARGO_EMULATOR_QUIRKS` names, with `changes` on top."""
        name = os.environ.get("CARGO_EMULATOR_QUIRKS") or "default"
        if name not in ("default", "opposite"):
            raise ValueError(f"CARGO_EMULATOR_QUIRKS must be 'default' or 'opposite', not {name!r}.")
        return cls.opposite(**changes) if name == "opposite" else cls(**changes)
