"""Every task, for sync flows. `cargo_prefect.tasks.aio` has the same names for async flows."""

from cargo_prefect.tasks import aio
from cargo_prefect.tasks.bridge import sync_task

send_message = sync_task(aio.send_message)
wait_for_reply = sync_task(aio.wait_for_reply)
ask = sync_task(aio.ask)
cancel_reply = sync_task(aio.cancel_reply)
read_replies = sync_task(aio.read_replies)
watch_heartbeat = sync_task(aio.watch_heartbeat)

run_batch = sync_task(aio.run_batch)
estimate_batch = sync_task(aio.estimate_batch)
evaluate_agent = sync_task(aio.evaluate_agent)
cancel_job = sync_task(aio.cancel_job)
forget_job = sync_task(aio.forget_job)

create_agent_from_template = sync_task(aio.create_agent_from_template)
attach_knowledge = sync_task(aio.attach_knowledge)
deploy_agent = sync_task(aio.deploy_agent)
plan_agent = sync_task(aio.plan_agent)
apply_agent = sync_task(aio.apply_agent)
rollback_agent = sync_task(aio.rollback_agent)

list_agents = sync_task(aio.list_agents)
get_agent = sync_task(aio.get_agent)
create_agent = sync_task(aio.create_agent)
update_agent = sync_task(aio.update_agent)
delete_agent = sync_task(aio.delete_agent)

list_templates = sync_task(aio.list_templates)
get_template = sync_task(aio.get_template)

list_releases = sync_task(aio.list_releases)
get_draft = sync_task(aio.get_draft)
get_deployed_release = sync_task(aio.get_deployed_release)
update_draft = sync_task(aio.update_draft)
deploy_draft = sync_task(aio.deploy_draft)

get_release = sync_task(aio.get_release)

list_connectors = sync_task(aio.list_connectors)
list_models = sync_task(aio.list_models)
find_model = sync_task(aio.find_model)

list_folders = sync_task(aio.list_folders)
get_folder = sync_task(aio.get_folder)
create_folder = sync_task(aio.create_folder)
update_folder = sync_task(aio.update_folder)
delete_folder = sync_task(aio.delete_folder)

upload_file = sync_task(aio.upload_file)
list_files = sync_task(aio.list_files)
find_files = sync_task(aio.find_files)
get_file = sync_task(aio.get_file)
read_file = sync_task(aio.read_file)
update_file = sync_task(aio.update_file)
delete_file = sync_task(aio.delete_file)
list_libraries = sync_task(aio.list_libraries)
get_library = sync_task(aio.get_library)
create_library = sync_task(aio.create_library)
update_library = sync_task(aio.update_library)
delete_library = sync_task(aio.delete_library)

list_mcp_servers = sync_task(aio.list_mcp_servers)
get_mcp_server = sync_task(aio.get_mcp_server)
create_mcp_server = sync_task(aio.create_mcp_server)
update_mcp_server = sync_task(aio.update_mcp_server)
add_to_mcp_server = sync_task(aio.add_to_mcp_server)
remove_from_mcp_server = sync_task(aio.remove_from_mcp_server)
delete_mcp_server = sync_task(aio.delete_mcp_server)
connect_mcp_client = sync_task(aio.connect_mcp_client)

list_memories = sync_task(aio.list_memories)
update_memory = sync_task(aio.update_memory)
delete_memory = sync_task(aio.delete_memory)

create_chat = sync_task(aio.create_chat)
get_chat = sync_task(aio.get_chat)
list_chats = sync_task(aio.list_chats)
rename_chat = sync_task(aio.rename_chat)
delete_chat = sync_task(aio.delete_chat)

get_message = sync_task(aio.get_message)
list_messages = sync_task(aio.list_messages)
cancel_messages = sync_task(aio.cancel_messages)

set_vote = sync_task(aio.set_vote)
list_votes = sync_task(aio.list_votes)

get_document = sync_task(aio.get_document)
list_document_versions = sync_task(aio.list_document_versions)
create_document = sync_task(aio.create_document)
reset_document = sync_task(aio.reset_document)

optimize_prompt = sync_task(aio.optimize_prompt)
evaluate_prompt = sync_task(aio.evaluate_prompt)
generate_json_schema = sync_task(aio.generate_json_schema)
generate_suggested_actions = sync_task(aio.generate_suggested_actions)

get_workspace = sync_task(aio.get_workspace)
get_user = sync_task(aio.get_user)
get_balance = sync_task(aio.get_balance)

start_batch = sync_task(aio.start_batch)
get_batch = sync_task(aio.get_batch)
list_batches = sync_task(aio.list_batches)
wait_for_batch = sync_task(aio.wait_for_batch)
cancel_batch = sync_task(aio.cancel_batch)
get_batch_results = sync_task(aio.get_batch_results)
download_batch = sync_task(aio.download_batch)
list_runs = sync_task(aio.list_runs)
get_run = sync_task(aio.get_run)
