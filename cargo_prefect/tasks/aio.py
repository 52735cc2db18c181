"""Every task, for async flows. `cargo_prefect.tasks` has the same names for sync flows."""

from cargo_prefect.api.client import CargoClient
from cargo_prefect.batch import jobs
from cargo_prefect.chat import replies, wait
from cargo_prefect.tasks import agents, batch, chat, creations, evaluation, heartbeat, server_batches
from cargo_prefect.tasks.bridge import async_task

send_message = async_task(chat.send_message)
wait_for_reply = async_task(chat.wait_for_reply)
ask = async_task(chat.ask)
cancel_reply = async_task(wait.cancel_reply)
read_replies = async_task(replies.read_replies)
watch_heartbeat = async_task(heartbeat.watch_heartbeat)

run_batch = async_task(batch.run_batch)
estimate_batch = async_task(batch.estimate_batch)
evaluate_agent = async_task(evaluation.evaluate_agent)
cancel_job = async_task(jobs.cancel_job)
forget_job = async_task(creations.forget_job)

create_agent_from_template = async_task(agents.create_agent_from_template)
attach_knowledge = async_task(agents.attach_knowledge)
deploy_agent = async_task(agents.deploy_agent)
plan_agent = async_task(agents.plan_agent)
apply_agent = async_task(agents.apply_agent)
rollback_agent = async_task(agents.rollback_agent)

list_agents = async_task(CargoClient.list_agents)
get_agent = async_task(CargoClient.get_agent)
create_agent = async_task(creations.create_agent)
update_agent = async_task(CargoClient.update_agent)
delete_agent = async_task(CargoClient.delete_agent)

list_templates = async_task(CargoClient.list_templates)
get_template = async_task(CargoClient.get_template)

list_releases = async_task(CargoClient.list_releases)
get_draft = async_task(CargoClient.get_draft)
get_deployed_release = async_task(CargoClient.get_deployed_release)
update_draft = async_task(CargoClient.update_draft)
deploy_draft = async_task(creations.deploy_draft)

get_release = async_task(CargoClient.get_release)

list_connectors = async_task(CargoClient.list_connectors)
list_models = async_task(CargoClient.list_models)
find_model = async_task(CargoClient.find_model)

list_folders = async_task(CargoClient.list_folders)
get_folder = async_task(CargoClient.get_folder)
create_folder = async_task(CargoClient.create_folder)
update_folder = async_task(CargoClient.update_folder)
delete_folder = async_task(CargoClient.delete_folder)

upload_file = async_task(CargoClient.upload_file)
list_files = async_task(CargoClient.list_files)
find_files = async_task(CargoClient.find_files)
get_file = async_task(CargoClient.get_file)
read_file = async_task(CargoClient.read_file)
update_file = async_task(CargoClient.update_file)
delete_file = async_task(CargoClient.delete_file)
list_libraries = async_task(CargoClient.list_libraries)
get_library = async_task(CargoClient.get_library)
create_library = async_task(creations.create_library)
update_library = async_task(CargoClient.update_library)
delete_library = async_task(CargoClient.delete_library)

list_mcp_servers = async_task(CargoClient.list_mcp_servers)
get_mcp_server = async_task(CargoClient.get_mcp_server)
create_mcp_server = async_task(creations.create_mcp_server)
update_mcp_server = async_task(CargoClient.update_mcp_server)
add_to_mcp_server = async_task(CargoClient.add_to_mcp_server)
remove_from_mcp_server = async_task(CargoClient.remove_from_mcp_server)
delete_mcp_server = async_task(CargoClient.delete_mcp_server)
connect_mcp_client = async_task(CargoClient.connect_mcp_client)

list_memories = async_task(CargoClient.list_memories)
update_memory = async_task(CargoClient.update_memory)
delete_memory = async_task(CargoClient.delete_memory)

create_chat = async_task(creations.create_chat)
get_chat = async_task(CargoClient.get_chat)
list_chats = async_task(CargoClient.list_chats)
rename_chat = async_task(CargoClient.rename_chat)
delete_chat = async_task(CargoClient.delete_chat)

get_message = async_task(CargoClient.get_message)
list_messages = async_task(CargoClient.list_messages)
cancel_messages = async_task(CargoClient.cancel_messages)

set_vote = async_task(CargoClient.set_vote)
list_votes = async_task(CargoClient.list_votes)

get_document = async_task(CargoClient.get_document)
list_document_versions = async_task(CargoClient.list_document_versions)
create_document = async_task(creations.create_document)
reset_document = async_task(CargoClient.reset_document)

optimize_prompt = async_task(creations.optimize_prompt)
evaluate_prompt = async_task(CargoClient.evaluate_prompt)
generate_json_schema = async_task(creations.generate_json_schema)
generate_suggested_actions = async_task(creations.generate_suggested_actions)

get_workspace = async_task(CargoClient.get_workspace)
get_user = async_task(CargoClient.get_user)
get_balance = async_task(CargoClient.get_balance)

start_batch = async_task(server_batches.start_batch)
get_batch = async_task(CargoClient.get_batch)
list_batches = async_task(CargoClient.list_batches)
wait_for_batch = async_task(server_batches.wait_for_batch)
cancel_batch = async_task(CargoClient.cancel_batch)
get_batch_results = async_task(CargoClient.get_batch_results)
download_batch = async_task(CargoClient.download_batch)
list_runs = async_task(CargoClient.list_runs)
get_run = async_task(CargoClient.get_run)
