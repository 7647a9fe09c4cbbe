"""Tools to offer the teacher. They are many, so that a student must read their list and cannot learn them by heart."""

from typing import Any, NamedTuple

# In a request, {0} is a topic, {1} a path and {2} a number.
_TABLE = """
web_search | Search the web. | query | Search the web for {0}.
read_file | Read a file. | path | Show me what is in {1}.
create_ticket | Open a ticket. | title | Open a ticket with the title '{0}'.
delete_file | Delete a file. | path | Please remove {1}.
find_books | Find books in the library. | subject | Does the library have books on {0}?
get_order | Look an order up. | order_id | Where is my order {2}?
run_tests | Run the tests in a file. | file | Run the tests in {1}.
add_note | Save a note. | text | Make a note that says '{0}'.
translate | Translate text into German. | text | Use the translator on '{0}'.
count_lines | Count the lines of a file. | filename | How many lines does {1} have?
refund | Refund an invoice. | invoice | Refund invoice {2}.
get_news | Fetch today's news. | topic | What is the news about {0} today?
format_code | Format a source file. | path | Tidy up the layout of {1}.
kill_job | Stop a running job. | job_id | Stop job {2}.
track_parcel | Track a parcel. | number | Has parcel {2} arrived?
write_file | Write a file. | path content | Write a function on {0} into {1}.
send_email | Send an email. | subject to body | Email the team about {0}.
grep | Search files. | pattern folder | Find '{0}' in the folder docs.
comment | Comment on a change. | change_id text | Praise change {2} in a comment.
unlock_account | Unlock a customer's account. | account | Account {2} is locked. Can you let them back in?
git_blame | Show who last changed each line of a file. | file | Who last touched {1}?
git_log | List the commits that changed a path. | path limit | Show the last three commits to {1}.
stage | Add a file to the next commit. | pathspec | Stage {1}.
commit | Commit the staged changes. | message | Commit with the message '{0}'.
merge_request | Merge a pull request. | request | Pull request {2} is approved, so merge it.
new_branch | Create a branch. | name | Start a branch called '{0}'.
lint | Check a file for mistakes of style. | target | Are there lint warnings in {1}?
typecheck | Check the types in a module. | module | Check the types of {1}.
exec_script | Run a Python script and return its output. | script | Execute {1} and tell me what it prints.
profile | Measure where a program spends its time. | program | Why is {1} so slow? Profile it.
move | Rename or move a file. | source destination | Move {1} into the folder old.
copyFile | Copy a file. | from to | Copy {1} to the folder backup.
stat | Get a file's size and date. | path | How large is {1}?
make_executable | Let a file be run as a program. | file_path | Make {1} executable.
compress | Pack a file into a zip archive. | input | Zip {1} for me.
upload | Upload a file to cloud storage. | local_path bucket | Put {1} into the bucket named shared.
restore | Bring a file back from the last backup. | name | I lost {1}. Get it back.
open_editor | Open a file in the user's editor. | uri | Open {1} in my editor.
list_symbols | List the functions and classes of a file. | source_file | Which functions does {1} define?
print_document | Send a file to the printer. | document | I need {1} on paper.
replace_text | Replace text in a file. | file old new | In {1}, change foo to bar.
sha256 | Compute a file's checksum. | filepath | What is the checksum of {1}?
scan | Scan a file for leaked secrets. | location | Are there leaked secrets in {1}?
coverage | Report how much of a module its tests cover. | module_path | How well is {1} covered by tests?
share_link | Make a public link to a file. | item | Give me a link to {1} that I can share.
getBalance | Get the balance of a bank account. | accountNumber | How much money is in account {2}?
block_card | Block a payment card. | card | My card {2} was stolen!
pay_bill | Pay a bill. | reference | Settle bill {2}.
cancel_booking | Cancel a hotel booking. | booking | I no longer need booking {2}.
check_in | Check in for a flight. | confirmation | Check me in. My confirmation number is {2}.
stock_level | Say how many of a product are in stock. | sku | Do we have any of product {2} left?
add_to_cart | Put a product into the cart. | product_id quantity | I will take two of item {2}.
crm.lookup | Fetch a customer's record. | customer | Who is customer {2}?
close_issue | Close an issue. | issue reason | Close issue {2} as a duplicate.
renew_loan | Extend a library loan. | loan_id | I need more time for loan {2}.
restart | Restart a server. | server | Server {2} hangs. Reboot it.
fetch_logs | Get the log of a build. | build | Show the log of build {2}.
rollback | Undo a deployment. | deployment_id | Deployment {2} broke the site. Undo it.
ack_alert | Acknowledge an alert. | alert | I have seen alert {2}. Acknowledge it.
read_sensor | Get a sensor's latest reading. | sensor_id | What does sensor {2} say now?
factorize | Give the prime factors of a number. | n | What are the prime factors of {2}?
convert_currency | Convert money at today's rate. | amount source target | How much are {2} yen in euros today?
dial | Phone an extension. | extension | Ring extension {2}.
approve_expense | Approve an expense claim. | claim | Claim {2} looks fine. Approve it.
get_lab_result | Fetch the result of a laboratory test. | sample | Is the result for sample {2} in?
assign | Assign a task to a team. | task team | Give task {2} to the support team.
locate_vehicle | Find where a vehicle is. | vehicle_id | Where is van {2} right now?
describe_instance | Describe a virtual machine. | instance | Tell me about virtual machine {2}.
set_timer | Start a timer. | seconds | Start a timer for {2} seconds.
redeem | Redeem a voucher. | code | I would like to use voucher {2}.
wiki | Fetch an article from the encyclopedia. | title | Get the encyclopedia's article on {0}.
search_papers | Search scientific papers. | keywords | Find recent papers on {0}.
generate_image | Draw a picture from a description. | prompt | Draw me a picture of {0}.
play_music | Play a song or a playlist. | name | Play the playlist '{0}'.
findVideos | Search for videos. | q | I want to watch a video about {0}.
calendar_add | Add an event to the calendar. | title date | Put a meeting on {0} into my calendar for Friday.
remind | Set a reminder. | about time | Remind me of {0} at noon.
post_message | Post to a chat channel. | text channel | Post '{0}' in the channel general.
search_mail | Search the user's mailbox. | terms | Did anyone email me about {0}?
find_courses | List courses on a subject. | field | Is there a course that I can take on {0}?
todo_add | Add an item to the to-do list. | item | Add '{0}' to my to-do list.
memory_recall | Recall what the user said in earlier chats. | cue | What did I tell you last week about {0}?
define | Look a term up in the dictionary. | term | Look up '{0}' in the dictionary.
subscribe | Subscribe to a newsletter. | newsletter | Sign me up for the newsletter on {0}.
find_expert | Find a colleague who knows a subject. | skill | Who in our company knows about {0}?
create_slides | Make a presentation. | theme count | Make five slides on {0}.
speak | Read text aloud. | words | Say '{0}' out loud.
start_poll | Start a poll. | question | Start a poll titled '{0}'.
kb_query | Search the company's handbook. | search_text | What does our handbook say about {0}?
nearby_events | List events near the user. | interest | Are there events on {0} near me?
shop_search | Search the shop's catalogue. | product | Does the shop sell anything to do with {0}?
mkdir | Create a folder. | directory | Create a folder named '{0}'.
trends | Get how often a term is searched for. | phrase | How popular are searches for {0} this month?
delegate | Hand a task to another agent. | instruction | Have another agent research {0}.
find_podcast | Search for podcasts. | about | Find a podcast on {0}.
"""


class Tool(NamedTuple):
    name: str
    description: str
    parameters: str  # with spaces between them
    request: str  # which gives the first of them

    def definition(self) -> dict[str, Any]:
        properties = {each: {"type": "string"} for each in self.parameters.split()}
        parameters = {"type": "object", "properties": properties, "required": [*properties]}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


TOOLS = [Tool(*line.split(" | ")) for line in _TABLE.strip().splitlines()]
